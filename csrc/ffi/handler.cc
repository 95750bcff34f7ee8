// The one XLA FFI handler. It only enqueues work on XLA's stream, so CUDA graphs can capture it.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>

#include "call_buffers.h"
#include "driver.h"
#include "program.h"
#include "staging.h"
#include "xla/ffi/api/ffi.h"

namespace jax_flash {
namespace {

namespace ffi = xla::ffi;
using Buffers = std::vector<char*>;

// A loaded cubin. Call sites with equal ones share it, and the last of them unloads it.
class Kernel {
 public:
  static std::shared_ptr<const Kernel> of(const Launch& launch) {
    static std::mutex mutex;
    static auto& loaded = *new std::unordered_map<std::string, std::weak_ptr<const Kernel>>;
    const std::lock_guard lock(mutex);
    if (const auto found = loaded.find(launch.cubin); found != loaded.end()) {
      if (auto kernel = found->second.lock()) return kernel;
    }
    for (auto entry = loaded.begin(); entry != loaded.end();)
      entry = entry->second.expired() ? loaded.erase(entry) : std::next(entry);
    auto kernel = std::make_shared<const Kernel>(launch);
    loaded[launch.cubin] = kernel;
    return kernel;
  }

  explicit Kernel(const Launch& launch) : library_(nullptr, driver_symbol<Unload>("cuLibraryUnload")) {
    CUlibrary library;
    CUDA_CALL(cuLibraryLoadData, &library, launch.cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
    library_.reset(library);
    CUDA_CALL(cuLibraryGetKernel, &handle, library, launch.name.c_str());
  }

  CUkernel handle;

 private:
  using Unload = decltype(cuLibraryUnload);
  std::unique_ptr<std::remove_pointer_t<CUlibrary>, Unload*> library_;
};

void enqueue(const Launch& launch, CUkernel kernel, const Buffers& buffers, CUstream stream) {
  alignas(CUtensorMap) char parameters[kMaxParameterBytes];
  std::memcpy(parameters, launch.parameters.data(), launch.parameters.size());
  for (const PointerParameter& pointer : launch.pointers)
    std::memcpy(parameters + pointer.position, &buffers[pointer.buffer], sizeof(void*));
  for (const TensorMapParameter& map : launch.tensor_maps) {
    constexpr cuuint32_t kEveryElement[] = {1, 1, 1, 1, 1};
    CUDA_CALL(cuTensorMapEncodeTiled, reinterpret_cast<CUtensorMap*>(parameters + map.position), map.element,
              map.extents.size(), buffers[map.buffer], map.extents.data(), map.strides.data(), map.box.data(),
              kEveryElement, CU_TENSOR_MAP_INTERLEAVE_NONE, map.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
              CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }
  CUlaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (launch.cluster_size > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value.clusterDim = {launch.cluster_size, 1, 1};
  }
  if (launch.use_pdl) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  const CUlaunchConfig config{launch.cta_count, 1,    1, launch.thread_count, 1, 1, launch.smem_bytes, stream,
                              attributes,       count};
  void* arguments[] = {parameters};
  CUDA_CALL(cuLaunchKernelEx, &config, reinterpret_cast<CUfunction>(kernel), arguments, nullptr);
}

// The state of one call site in one executable. Several devices and host threads may run it at once.
class CallSite {
 public:
  static ffi::TypeId id;

  // It does not use the driver, so a program can be compiled where there is no GPU.
  explicit CallSite(std::string_view description) : program_(decode(description)) {}

  // Loads the kernels into the device's context, and allows them more than 48 KB of shared memory.
  void load_kernels(int device_ordinal) {
    const std::lock_guard lock(mutex_);
    if (loaded_devices_.count(device_ordinal)) return;
    const PrimaryContext context(device_ordinal);
    kernels_.resize(program_.commands.size());
    for (size_t i = 0; i < kernels_.size(); ++i) {
      Launch* const launch = std::get_if<Launch>(&program_.commands[i]);
      if (!launch) continue;
      if (!kernels_[i]) kernels_[i] = Kernel::of(*launch), std::string().swap(launch->cubin);
      CUfunction function;
      CUDA_CALL(cuKernelGetFunction, &function, kernels_[i]->handle);
      CUDA_CALL(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                launch->smem_bytes);
    }
    loaded_devices_.insert(device_ordinal);
  }

  void run(CUstream stream, ffi::RemainingArgs operands, ffi::RemainingRets results) {
    const Buffers buffers = get_buffer_addresses(program_, operands, results);
    if (std::none_of(buffers.begin(), buffers.end(), is_misaligned)) return enqueue_steps(buffers, stream);
    staging_.run(buffers, program_.buffer_bytes, operands.size(), stream,
                 [&](const Buffers& aligned) { enqueue_steps(aligned, stream); });
  }

 private:
  void enqueue_steps(const Buffers& buffers, CUstream stream) const {
    for (size_t i = 0; i < kernels_.size(); ++i) {
      if (kernels_[i]) {
        enqueue(std::get<Launch>(program_.commands[i]), kernels_[i]->handle, buffers, stream);
      } else if (const Alias* const alias = std::get_if<Alias>(&program_.commands[i])) {
        if (buffers[alias->result] != buffers[alias->operand])
          enqueue_copy(buffers[alias->result], buffers[alias->operand], program_.buffer_bytes[alias->result],
                       stream);
      } else {
        const auto [buffer, value] = std::get<Fill>(program_.commands[i]);
        CUDA_CALL(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(buffers[buffer]), value,
                  program_.buffer_bytes[buffer], stream);
      }
    }
  }

  Program program_;
  std::vector<std::shared_ptr<const Kernel>>
      kernels_;  // one per command; null for a command that launches nothing
  std::mutex mutex_;
  std::set<int> loaded_devices_;
  StagingBuffers staging_;
};

ffi::TypeId CallSite::id = {};

ffi::Error as_error(const std::exception& error) {
  return ffi::Error::Internal(std::string("jax_flash: ") + error.what());
}

ffi::ErrorOr<std::unique_ptr<CallSite>> instantiate(std::string_view description) try {
  return std::make_unique<CallSite>(description);
} catch (const std::exception& error) {
  return ffi::Unexpected(as_error(error));
}

// Loading a kernel may wait for all work on the device. In the execute stage, that would include this
// executable's own, such as a collective that cannot finish until this thread launches more.
ffi::Error prepare(int32_t device_ordinal, CallSite* site, ffi::RemainingArgs, ffi::RemainingRets,
                   ffi::Dictionary) try {
  site->load_kernels(device_ordinal);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return as_error(error);
}

ffi::Error execute(CUstream stream, int32_t device_ordinal, CallSite* site, ffi::RemainingArgs operands,
                   ffi::RemainingRets results, ffi::Dictionary) try {
  site->load_kernels(device_ordinal);  // returns at once if XLA has run the prepare stage
  site->run(stream, operands, results);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return as_error(error);
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, instantiate,
                       ffi::Ffi::BindInstantiate().Attr<std::string_view>("program"));

XLA_FFI_DEFINE_HANDLER(kPrepare, prepare,
                       ffi::Ffi::BindPrepare()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Ctx<ffi::State<CallSite>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs());

XLA_FFI_DEFINE_HANDLER(kExecute, execute,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<CUstream>>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .Ctx<ffi::State<CallSite>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

PYBIND11_MODULE(_ffi, module) {
  namespace py = pybind11;
  using namespace py::literals;
  static auto type_info = ffi::MakeTypeInfo<CallSite>();
  module.attr("PROGRAM_VERSION") = kProgramVersion;
  module.attr("STATE_TYPE") =
      py::dict("type_id"_a = py::capsule(&CallSite::id), "type_info"_a = py::capsule(&type_info));
  module.attr("HANDLER") = py::dict("instantiate"_a = py::capsule(reinterpret_cast<void*>(kInstantiate)),
                                    "prepare"_a = py::capsule(reinterpret_cast<void*>(kPrepare)),
                                    "execute"_a = py::capsule(reinterpret_cast<void*>(kExecute)));
  module.def("list_command_names", [](std::string_view description) {
    py::list names;
    for (const auto& command : decode(description).commands) {
      const Launch* const launch = std::get_if<Launch>(&command);
      names.append(launch ? launch->name : std::holds_alternative<Fill>(command) ? "fill" : "alias");
    }
    return names;
  });
}

}  // namespace jax_flash
