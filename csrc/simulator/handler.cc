// The simulator as a CPU target of the `jax_flash` custom call. build_tools/simulator.py loads it by ctypes.
//
// It reads the same launch description as the CUDA handler, with each kernel's PTX in place of its cubin.
#include <algorithm>
#include <cfenv>
#include <cstring>
#include <mutex>
#include <set>
#include <unordered_map>

#include "call_buffers.h"
#include "scheduler.h"

namespace jax_flash::simulator {
namespace {

namespace ffi = xla::ffi;

// The mutex guards all of these. Virtual devices call the handler from several threads.
std::mutex mutex;
Settings settings{.seed = 0, .max_resident_cta_count = 4};
std::unordered_map<std::string, std::shared_ptr<const Kernel>> kernel_cache;  // by PTX
std::set<std::string> executed_lines;

Settings get_settings() {
  const std::lock_guard lock(mutex);
  return settings;
}

void record_executed_lines(const Kernel& kernel) {
  std::set<const SourceLocation*> locations;
  for (size_t i = 0; i < kernel.instructions.size(); ++i) {
    const SourceLocation* location =
        kernel.was_executed[i] ? kernel.instructions[i].statement->location : nullptr;
    for (; location && locations.insert(location).second; location = location->caller)
      executed_lines.insert(concatenate(*location->file, ':', location->line));
  }
}

std::shared_ptr<const Kernel> get_kernel(const std::string& ptx) {
  constexpr size_t kMaxCachedKernelCount = 64;
  const std::lock_guard lock(mutex);
  if (const auto found = kernel_cache.find(ptx); found != kernel_cache.end()) return found->second;
  if (kernel_cache.size() >= kMaxCachedKernelCount) {
    for (const auto& [_, kernel] : kernel_cache) record_executed_lines(*kernel);
    std::erase_if(kernel_cache, [](const auto& entry) { return entry.second.use_count() == 1; });
  }
  return kernel_cache.emplace(ptx, std::make_shared<const Kernel>(ptx)).first->second;
}

// Operands are read-only and results are poisoned, unless a result aliases an operand.
std::vector<Buffer> make_buffers(const Program& program, ffi::RemainingArgs operands,
                                 ffi::RemainingRets results) {
  const std::vector<char*> addresses = get_buffer_addresses(program, operands, results);
  const auto first_result = addresses.begin() + operands.size();
  std::vector<Buffer> buffers;
  for (size_t i = 0; i < addresses.size(); ++i) {
    buffers.push_back({addresses[i], program.buffer_bytes[i],
                       std::find(first_result, addresses.end(), addresses[i]) != addresses.end()});
    if (std::find(addresses.begin(), first_result, addresses[i]) == first_result)
      std::memset(addresses[i], kPoison, buffers[i].size);
  }
  return buffers;
}

// XLA's threads flush subnormals, which only the instructions with .ftz may do.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

ffi::Error execute(std::string_view description, ffi::RemainingArgs operands,
                   ffi::RemainingRets results) try {
  const DefaultFloatEnvironment environment;
  const Program program = decode(description);
  std::vector<std::shared_ptr<const Kernel>> kernels;
  for (const auto& command : program.commands) {
    const Launch* const launch = std::get_if<Launch>(&command);
    kernels.push_back(launch ? get_kernel(launch->cubin) : nullptr);
  }
  const Settings current_settings = get_settings();
  run_program(program, kernels, make_buffers(program, operands, results), current_settings);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("jax_flash simulator: ") + error.what());
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_flash_simulate, execute,
    ffi::Ffi::Bind().Attr<std::string_view>("program").RemainingArgs().RemainingRets());

extern "C" void configure_simulator(uint64_t seed, uint32_t max_resident_cta_count) {
  const std::lock_guard lock(mutex);
  settings = {seed, max_resident_cta_count};
}

// One "file:line" for each source line that has been executed. The text is valid until the next call.
extern "C" const char* list_executed_lines() {
  static std::string text;
  const std::lock_guard lock(mutex);
  for (const auto& [_, kernel] : kernel_cache) record_executed_lines(*kernel);
  text.clear();
  for (const std::string& line : executed_lines) text += line + '\n';
  return text.c_str();
}

#pragma GCC visibility pop

}  // namespace jax_flash::simulator
