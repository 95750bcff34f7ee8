// The CUDA driver, opened at first use so that the extension also loads where there is none.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace jax_flash {

template <class Function>
Function* driver_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* const symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol) throw std::runtime_error(std::string("found no NVIDIA driver that provides ") + name);
  return reinterpret_cast<Function*>(symbol);
}

inline void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = "unknown error";
  driver_symbol<decltype(cuGetErrorString)>("cuGetErrorString")(result, &reason);
  throw std::runtime_error(std::string(call) + " failed: " + reason);
}

}  // namespace jax_flash

// Calls a driver function, and throws if it fails.
#define CUDA_CALL(function, ...)                                                         \
  do {                                                                                   \
    static auto* const symbol = jax_flash::driver_symbol<decltype(function)>(#function); \
    jax_flash::check(symbol(__VA_ARGS__), #function);                                    \
  } while (false)

namespace jax_flash {

// Makes a device's primary context, which is the one that XLA uses, current for the lifetime of this object.
class PrimaryContext {
 public:
  explicit PrimaryContext(int device_ordinal) {
    CUcontext context;
    CUDA_CALL(cuDeviceGet, &device_, device_ordinal);
    CUDA_CALL(cuCtxGetCurrent, &previous_);
    CUDA_CALL(cuDevicePrimaryCtxRetain, &context, device_);
    CUDA_CALL(cuCtxSetCurrent, context);
  }

  PrimaryContext(const PrimaryContext&) = delete;

  ~PrimaryContext() {
    driver_symbol<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent")(previous_);
    driver_symbol<decltype(cuDevicePrimaryCtxRelease)>("cuDevicePrimaryCtxRelease_v2")(device_);
  }

 private:
  CUdevice device_;
  CUcontext previous_;
};

}  // namespace jax_flash
