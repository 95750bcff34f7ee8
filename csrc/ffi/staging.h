// Aligned copies of misaligned buffers.
//
// XLA's dynamic-slice fusion passes a slice of an operand or a result in place, at any offset. TMA and vector
// accesses need 16 bytes of alignment. An aligned slice, such as a layer of stacked weights, is never copied.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "driver.h"

namespace jax_flash {

inline bool is_misaligned(const char* address) { return reinterpret_cast<uintptr_t>(address) % 16 != 0; }

inline void enqueue_copy(char* target, const char* source, uint64_t size, CUstream stream) {
  CUDA_CALL(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(target), reinterpret_cast<CUdeviceptr>(source), size,
            stream);
}

// The copies of one call site. Each is allocated at first use and kept, since a CUDA graph may hold its
// address.
class StagingBuffers {
 public:
  // Calls `enqueue` with `addresses`, where each misaligned one is replaced by a copy. The first
  // `operand_count` are copied in before the call, and the others are copied back after it.
  template <class Enqueue>
  void run(const std::vector<char*>& addresses, const std::vector<uint64_t>& sizes, size_t operand_count,
           CUstream stream, Enqueue enqueue) {
    const std::lock_guard lock(mutex_);  // host threads share the copies, so their work must not interleave
    std::vector<char*> aligned = addresses;
    for (size_t i = 0; i < addresses.size(); ++i) {
      if (!is_misaligned(addresses[i])) continue;
      // A result that aliases an operand shares that operand's copy.
      size_t first = 0;
      while (addresses[first] != addresses[i] || sizes[first] != sizes[i]) ++first;
      aligned[i] = get_copy(first, sizes[i]);
      if (i < operand_count) enqueue_copy(aligned[i], addresses[i], sizes[i], stream);
    }
    enqueue(aligned);
    for (size_t i = operand_count; i < addresses.size(); ++i) {
      if (aligned[i] != addresses[i]) enqueue_copy(addresses[i], aligned[i], sizes[i], stream);
    }
  }

 private:
  struct Free {
    void operator()(char* address) const {
      driver_symbol<decltype(cuMemFree)>("cuMemFree_v2")(reinterpret_cast<CUdeviceptr>(address));
    }
  };

  char* get_copy(size_t buffer_index, uint64_t size) {
    CUdevice device;
    CUDA_CALL(cuCtxGetDevice, &device);
    auto& buffer = copies_[{device, buffer_index}];
    if (!buffer) {
      // Only the relaxed mode allows an allocation while a stream is being captured.
      CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
      CUDA_CALL(cuThreadExchangeStreamCaptureMode, &mode);
      CUdeviceptr address;
      const CUresult result = driver_symbol<decltype(cuMemAlloc)>("cuMemAlloc_v2")(&address, size);
      CUDA_CALL(cuThreadExchangeStreamCaptureMode, &mode);
      check(result, "allocating an aligned copy of a misaligned slice");
      buffer.reset(reinterpret_cast<char*>(address));
    }
    return buffer.get();
  }

  std::mutex mutex_;
  std::map<std::pair<CUdevice, size_t>, std::unique_ptr<char, Free>> copies_;
};

}  // namespace jax_flash
