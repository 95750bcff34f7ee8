// The address spaces, with their bounds checks, and the shared memory that pending asynchronous work uses.
#pragma once

#include <vector>

#include "common.h"

namespace jax_flash::simulator {

enum class Space { kGeneric, kGlobal, kShared, kSharedCluster, kLocal, kParameter };
enum class Access { kRead, kWrite };

// A generic address is a region's index above a 40-bit offset. Each buffer of a call is a region of its own,
// so no overrun can reach a neighbour.
enum Region : uint64_t {
  kNullRegion,
  kSharedRegion,
  kLocalRegion,
  kParameterRegion,
  kModuleRegion,
  kFirstBufferRegion
};
inline constexpr int kRegionShift = 40;

constexpr uint64_t make_generic_address(uint64_t region, uint64_t offset = 0) {
  return (region << kRegionShift) + offset;
}

// A shared address is a 24-bit offset, whose first KB is reserved. `mapa` puts 1 + the rank of a CTA above
// it.
inline constexpr int kRankShift = 24;
inline constexpr uint32_t kDynamicSharedOffset = 1024, kSharedOffsetMask = (1 << kRankShift) - 1;

// Fresh memory holds this byte, which is NaN in every floating-point format and -1 as an integer.
inline constexpr char kPoison = -1;

inline void check_alignment(uint64_t address, uint64_t alignment) {
  if (address % alignment)
    fail("misaligned address 0x", std::hex, address, std::dec, ": it needs an alignment of ", alignment,
         " bytes");
}

struct Buffer {
  char* data;
  uint64_t size;
  bool is_writable;

  // `name` is for the error message.
  char* access(uint64_t offset, uint64_t byte_count, Access access, const char* name) const {
    if (offset > size || byte_count > size - offset)
      fail("out-of-bounds access of ", byte_count, " bytes at offset ", int64_t(offset), " of ", name, " of ",
           size, " bytes");
    if (access == Access::kWrite && !is_writable) fail("write to ", name, " that is read-only");
    return data + offset;
  }
};

// One CTA's shared memory. An asynchronous operation moves its data when it is issued, and then holds the
// bytes that it uses until it completes. Any conflicting access in between is reported, so the true time of
// the move cannot matter.
class SharedMemory {
 public:
  explicit SharedMemory(uint32_t size) : bytes_(size, kPoison), words_((size + 3) / 4) {}

  // For ordinary loads and stores.
  char* access(uint32_t offset, uint32_t size, Access access);

  // For asynchronous operations. TMA and wgmma use the async proxy, and `cp.async` does not.
  char* hold(uint32_t offset, uint32_t size, Access access, const SourceLocation* holder);
  void release(uint32_t offset, uint32_t size, Access access);

  // fence.proxy.async. A fence in any thread of the CTA counts for the stores of all.
  void fence_async_proxy() { ++fence_count_; }

 private:
  struct Word {
    const SourceLocation* holder = nullptr;  // the latest
    uint32_t unfenced_until = 0;  // the `fence_count_` from which the async proxy sees the last store
    uint16_t pending_read_count = 0;
    bool has_pending_write = false;
  };

  template <class Visit>
  char* visit_words(uint32_t offset, uint32_t size, Visit visit);
  static void check_hazard(const Word& word, uint32_t offset, Access access);

  std::vector<char> bytes_;
  std::vector<Word> words_;
  uint32_t fence_count_ = 0;
};

// TMA's and wgmma's permutation of the 16-byte chunks in rows of `swizzle_bytes`, which is 16 for none.
inline uint32_t apply_swizzle(uint32_t offset, uint32_t swizzle_bytes) {
  return offset ^ (offset >> 7 & (swizzle_bytes / 16 - 1)) << 4;
}

}  // namespace jax_flash::simulator
