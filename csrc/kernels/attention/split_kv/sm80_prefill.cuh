// Kernel: split-KV and paged prefill on `mma.sync`. It is persistent, and runs the forward mainloop of
// forward/sm80_mainloop.cuh on the work tiles of prepare_scheduler.cuh.
#pragma once

#include "attention/forward/sm80_mainloop.cuh"
#include "attention/split_kv/paged_kv.cuh"
#include "attention/split_kv/prefill_interface.cuh"
#include "attention/split_kv/prefill_tile.cuh"

namespace jax_flash {

struct KvBlockIterator {
  const WorkTile& tile;
  int key, remaining_count;

  INLINE bool is_partial() const { return tile.is_partial(key); }
  INLINE bool advance() { return key = tile.get_next_key(key), --remaining_count > 0; }
};

// Each warp copies kKeysPerWarp rows of a KV block, and then upcasts and rotates them.
class PagedKvLoader {
 public:
  INLINE PagedKvLoader(const Params& params, SharedStorage& smem)
      : params_(params),
        smem_(smem),
        first_row_(get_warp_index() * kKeysPerWarp),
        kv_(params, get_sequence_info(params, smem.tile.batch), smem.tile.head) {
    if (has_rows()) start_page_lookup(smem.tile.last_key);
  }

  INLINE void start_key_copy(const KvBlockIterator& blocks) {
    if (!has_rows()) return;
    index_ = next_.get_token_index(params_, smem_.tile.batch);
    if (blocks.remaining_count > 1) start_page_lookup(smem_.tile.get_next_key(blocks.key));
    kv_.copy_keys(params_, get_key_rows(), index_);
  }

  INLINE void start_value_copy(const KvBlockIterator&) const {
    if (has_rows()) kv_.copy_values(params_, get_value_rows(), index_);
  }

  INLINE void finish_key_copy(const KvBlockIterator& blocks) const {
    if (has_rows())
      get_key_rows().upcast_in_place(), get_key_rows().apply_rope(params_, blocks.key + first_row_);
  }

  INLINE void finish_value_copy() const {
    if (has_rows()) get_value_rows().upcast_in_place();
  }

 private:
  static constexpr int kKeysPerWarp = round_up(kBlockKeys / kWarpCount, 8);

  INLINE bool has_rows() const { return kKeysPerWarp * kWarpCount == kBlockKeys || first_row_ < kBlockKeys; }
  INLINE WarpKvRows<Stored, kKeysPerWarp, kHeadDim, KeyTile> get_key_rows() const {
    return {smem_.k, first_row_};
  }
  INLINE WarpKvRows<Stored, kKeysPerWarp, kValueDim, ValueTile> get_value_rows() const {
    return {smem_.v, first_row_};
  }

  INLINE void start_page_lookup(int key) {
    next_ =
        PagedKv::start_lookup<kKeysPerWarp>(params_, smem_.tile.batch, key + first_row_, smem_.tile.key_end);
  }

  const Params& params_;
  SharedStorage& smem_;
  const int first_row_;
  const PagedKv kv_;
  PageLookup next_;
  int index_;
};

INLINE void run(const Params& params) {
  SharedStorage& smem = get_shared_storage<SharedStorage>();
  for_each_work_tile(
      params, smem.tile, SplitTileScheduler{}, make_work_tile, [&](const WorkTile& tile) INLINE_LAMBDA {
        ForwardMainloopSm80(params, smem)
            .run(KvBlockIterator{tile, tile.last_key, tile.kv_block_count}, PagedKvLoader(params, smem));
      });
}

}  // namespace jax_flash
