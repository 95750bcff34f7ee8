// The keys that each query attends to. Causal masks, sliding windows, offsets and lengths all reduce to this.
#pragma once

#include "common/types.cuh"

namespace jax_flash {

// Query i attends to key j if i < q_length, j < kv_length and min_diagonal <= j - i <= max_diagonal.
// mask_bounds.py writes these, with min_diagonal <= max_diagonal.
struct alignas(16) MaskBounds {
  int q_length, kv_length, min_diagonal, max_diagonal;

  // Exchanges the roles of queries and keys.
  INLINE MaskBounds transpose() const { return {kv_length, q_length, -max_diagonal, -min_diagonal}; }

  // Returns the bounds for a sequence of `length` keys, keeping the bottom-right alignment.
  INLINE MaskBounds truncate_kv_length(int length) const {
    const int new_length = clamp(length, 0, kv_length);
    return {q_length, new_length, max(min_diagonal + new_length - kv_length, -q_length),
            max(max_diagonal + new_length - kv_length, -q_length)};
  }

  INLINE Interval get_row_key_range(int query) const { return get_key_range(make_interval(query, 1)); }

  // Returns the keys that any of `queries` attends to.
  INLINE Interval get_key_range(Interval queries) const {
    queries.end = min(queries.end, q_length);
    return queries.empty()
               ? Interval{0, 0}
               : Interval{queries.begin + min_diagonal, queries.end + max_diagonal}.intersect({0, kv_length});
  }

  // Returns the keys that all of `queries` attend to, which therefore need no masking.
  INLINE Interval get_unmasked_key_range(Interval queries) const {
    if (queries.end > q_length) return {0, 0};
    return Interval{queries.end - 1 + min_diagonal, queries.begin + 1 + max_diagonal}.intersect(
        {0, kv_length});
  }

  // The same three ranges for the backward pass: the queries that attend to `key` or `keys`.
  INLINE Interval get_column_query_range(int key) const { return transpose().get_row_key_range(key); }
  INLINE Interval get_query_range(Interval keys) const { return transpose().get_key_range(keys); }
  INLINE Interval get_unmasked_query_range(Interval keys) const {
    return transpose().get_unmasked_key_range(keys);
  }
};

}  // namespace jax_flash
