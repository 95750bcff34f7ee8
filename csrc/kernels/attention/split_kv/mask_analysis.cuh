// Finds the KV blocks that a mask mod masks entirely, or not at all, without evaluating it on their scores.
//
// `bound_mask_mod` bounds the mask over a range of keys, and a binary search finds the longest range on which
// it is constant. Where the bounds are not tight, as for a read of a dense mask, the kernel evaluates every
// score.
#pragma once

#include "attention/mods.cuh"
#include "attention/split_kv/scheduler_metadata.cuh"
#include "generated/interface.cuh"

namespace jax_flash {

// Analyzes the queries `tokens` of the packed heads from `head` on.
class MaskAnalysis {
 public:
  INLINE MaskAnalysis(const Params& params, const SequenceInfo& sequence, int head, Interval tokens)
      : params_(params), sequence_(sequence), head_(head), tokens_(tokens) {}

  // Returns the range of the mask's values on `keys`, which must not be empty.
  INLINE ValueRange bound(Interval keys) const {
    // A producer has no registers for the terms that would be hoisted out of the search.
    const int vmap_index = prevent_hoisting(sequence_.vmap_index),
              sequence = prevent_hoisting(sequence_.sequence), head = prevent_hoisting(head_),
              token = prevent_hoisting(tokens_.begin);
    return bound_mask_mod(params_, {vmap_index, sequence, head, token, keys.begin},
                          {head, head + params_.packed_head_count - 1}, {token, tokens_.end - 1},
                          {keys.begin, keys.end - 1});
  }

  // Returns the furthest block boundary, at most `block_count` blocks from `key` in `direction` (1 or -1), up
  // to which the mask is known to equal `value`.
  INLINE int extend(int key, int direction, int block_count, bool value) const {
    NO_UNROLL
    while (block_count > 0) {
      const int step = ceil_div(block_count, 2), other = key + direction * step * kBlockKeys;
      const ValueRange range = bound({min(key, other), max(key, other)});
      if (range.is_exact() && range.low == value) {
        key = other, block_count -= step;
      } else {
        block_count = step - 1;
      }
    }
    return key;
  }

  // Removes the masked blocks at both ends of `keys`. The result starts on a block boundary of `keys`.
  INLINE Interval trim(Interval keys) const {
    if (!kHasMask || keys.empty()) return keys;
    const int end = keys.begin + round_up(keys.size(), kBlockKeys);
    keys.begin = extend(keys.begin, 1, (end - keys.begin) / kBlockKeys, false);
    keys.end = min(keys.end, extend(end, -1, (end - keys.begin) / kBlockKeys, false));
    return keys;
  }

 private:
  const Params& params_;
  const SequenceInfo& sequence_;
  const int head_;
  const Interval tokens_;
};

// Returns the keys that a decode tile, which holds all of its sequence's queries, has to read.
INLINE Interval get_decode_key_range(const Params& params, const SequenceInfo& sequence, int head) {
  const Interval tokens{0, sequence.mask_bounds.q_length};
  return MaskAnalysis(params, sequence, head, tokens).trim(sequence.mask_bounds.get_key_range(tokens));
}

}  // namespace jax_flash
