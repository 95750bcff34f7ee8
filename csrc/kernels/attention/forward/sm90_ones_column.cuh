// Computes the row sums of the rounded probabilities on the tensor cores: [O, sums] += P @ [V, ones].
//
// If V's width is a multiple of 64, the wgmma over its last 64 columns is extended to 72, and the
// descriptor's stride between swizzle atoms leads from V to a constant tile of ones. Other widths add a wgmma
// of 8 columns on that tile. Ordinary instructions would take two additions per probability.
#pragma once

#include "arch/sm90/tma.cuh"
#include "arch/sm90/wgmma.cuh"
#include "common/convert.cuh"

namespace jax_flash {

// Covers the 16 keys of one wgmma. It must be at a higher address than V.
template <class T>
struct OnesTile : SharedTile<T, 16, 64> {
  // All threads of the CTA call this, and must then synchronize.
  INLINE void fill() {
    for (int word = threadIdx.x; word < sizeof(*this) / 4; word += blockDim.x)
      reinterpret_cast<uint32_t*>(this)[word] = pack_pair<T>(1, 1);
    fence_async_proxy();
  }
};

// [O, sums] (+)= P @ [V, ones]. The last 8 columns of `result` receive the row sums.
template <class T, int kKeyCount, int kColumns>
INLINE void issue_wgmma_with_ones(Accumulator<kColumns + 8>& result,
                                  PackedFragment<T, kKeyCount>& probabilities,
                                  const SharedTile<T, kKeyCount, kColumns>& v, const OnesTile<T>& ones,
                                  bool accumulate) {
  constexpr int kLastColumns = kColumns % 64 == 0 ? 64 : 0, kLeadingColumns = kColumns - kLastColumns;
  const uint32_t ones_start = ones.get_mn_major_operand().start,
                 last_start = v.get_mn_major_operand(kLeadingColumns).start;
  const uint32_t first_word = kLastColumns ? last_start + (ones_start - last_start << 16) : ones_start;
  fence_operand(probabilities), fence_operand(result);
  fence_wgmma();
  UNROLL
  for (int k = 0; k < kKeyCount / 16; ++k) {
    if constexpr (kLeadingColumns > 0) {
      Wgmma<kLeadingColumns>::template issue<0, 1>(T{}, result.values, probabilities.get_k_slice(k),
                                                   v.get_mn_major_operand().get_k_slice(k),
                                                   accumulate || k > 0);
    }
    // The start address advances by 16 rows, and the stride to `ones` shrinks by the same amount.
    constexpr uint32_t kAdvance = kLastColumns ? 16 * 128 / 16 : 0;
    const uint64_t descriptor = make_descriptor(first_word, k * (kAdvance - (kAdvance << 16)));
    Wgmma<kLastColumns + 8>::template issue<0, 1>(T{}, result.values + kLeadingColumns / 2,
                                                  probabilities.get_k_slice(k), descriptor,
                                                  accumulate || k > 0);
  }
  commit_wgmma();
}

}  // namespace jax_flash
