"""The faults that `mutations.py` puts into the kernels, each with a test that has to catch it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mutation:
    header: str
    original: str
    replacement: str
    test: str  # a pytest node under tests/
    arch: str = "sm_90"


_DENSE = "numerics/test_attention.py::test_head_dims[128-128]"
_PAGED = "numerics/test_split_kv.py::test_decode_kernels[stream_k]"
_CLUSTER = "numerics/test_split_kv.py::test_decode_kernels[cluster]"
_GEMM = "numerics/test_grouped_matmul.py::test_group_offset[group_sizes]"
_MASK_BY_HEAD = "numerics/test_attention_options.py::test_mask_varies_by_head_when_all_heads_share_a_tile"
_FORWARD, _FORWARD_BASE = "attention/forward/sm90_mainloop.cuh", "attention/forward/sm90_mainloop_base.cuh"
_BACKWARD, _BACKWARD_PRODUCER = "attention/backward/sm90.cuh", "attention/backward/sm90_producer.cuh"
_DECODE, _PIPELINE, _SMEM_TILE = (
    "attention/split_kv/decode.cuh",
    "arch/sm90/pipeline.cuh",
    "common/smem_tile.cuh",
)

# fmt: off
MUTATIONS = {
    # Removed waits and fences
    "no-wait-for-queries": Mutation(_FORWARD_BASE, "smem_.q_pipelines[subtile_index_].wait_full(q_state_);", "", _DENSE),
    "no-wait-for-scores": Mutation(_FORWARD_BASE, "wait_wgmma<kPendingCount>(scores);", "fence_operand(scores);", _DENSE),
    "no-wait-for-values": Mutation(_FORWARD, "wait_kv_stage(smem.v_pipeline, v_state_);", "", _DENSE),
    "no-wait-for-output": Mutation(_FORWARD, "wait_wgmma<0>(out_, probabilities_);", "fence_operand(out_);", _DENSE),
    "no-wait-for-d-out": Mutation(_BACKWARD, "smem_.d_out_pipeline.wait_full(d_out_state_);", "", _DENSE),
    "no-wait-for-other-warpgroup": Mutation(_BACKWARD, "smem_.d_scores_written[d_scores_state_.stage()].wait(d_scores_state_.parity());", "", _DENSE),
    "no-wait-for-bulk-read": Mutation(_BACKWARD_PRODUCER, "wait_bulk_reads();", "", _DENSE),
    "no-wait-for-bulk-write": Mutation(_BACKWARD_PRODUCER, "if (stores_accum) wait_bulk_writes(), fence_bulk_copies();", "", _DENSE),
    "no-wait-for-semaphore": Mutation(_BACKWARD_PRODUCER, "load_semaphore(params.counters + index) >= target", "true", _DENSE),
    "no-wait-for-previous-launch": Mutation(_DECODE, "if (params.static_work_count) wait_grid_dependency();", "", _PAGED),
    "no-cluster-barrier": Mutation("attention/split_kv/cluster_decode.cuh", "  sync_cluster();\n  merge_rows", "  merge_rows", _CLUSTER),
    "no-proxy-fence": Mutation("attention/forward/sm90_ones_column.cuh", "fence_async_proxy();", "", _DENSE),
    "cp-async-wait-too-weak": Mutation("attention/split_kv/decode_mainloop.cuh", "wait_cp_async<1>();", "wait_cp_async<2>();", _PAGED),
    "no-syncthreads": Mutation("attention/forward/sm80_mainloop.cuh", "loader.finish_value_copy();\n      __syncthreads();", "", _DENSE, "sm_80"),
    # Barriers
    "wrong-full-phase": Mutation(_PIPELINE, ".wait(state.parity());", ".wait(state.parity() ^ 1);", _DENSE),
    "wrong-empty-phase": Mutation(_PIPELINE, ".wait(state.parity() ^ 1);", ".wait(state.parity());", _DENSE),
    "wrong-arrival-count": Mutation("attention/forward/sm90_smem.cuh", "k_pipeline.init(kConsumerWarpCount,", "k_pipeline.init(kConsumerWarpCount + 1,", _DENSE),
    "wrong-byte-count": Mutation("attention/forward/sm90_producer.cuh", "acquire_stage(state, sizeof(KeyTile))", "acquire_stage(state, sizeof(KeyTile) / 2)", _DENSE),
    "no-cluster-back-pressure": Mutation("gemm/sm90_tile_scheduler.cuh", "broadcast_.pipeline.wait_empty(state_);", "", "numerics/test_fp8.py::test_weight_gradient_of_many_empty_groups"),
    # Early stage releases
    "early-key-release": Mutation(_FORWARD_BASE, "wait_wgmma<kPendingCount>(scores);\n    mark_phase(Phase::consumer_softmax);\n    smem_.k_pipeline.release_stage(k_state_);", "smem_.k_pipeline.release_stage(k_state_);\n    wait_wgmma<kPendingCount>(scores);", _DENSE),
    "early-operand-release": Mutation("gemm/sm90_mainloop.cuh", "wait_wgmma<1>();", "", "numerics/test_grouped_matmul.py::test_all_gemm_configs_multi_wave"),
    "divergent-wgmma-wait": Mutation(_FORWARD, "    wait_for_pv();\n    if (has_keys) {\n", "    if (!has_keys) wait_wgmma<1>(), wait_wgmma<0>();\n    if (has_keys) {\n      wait_for_pv();\n", _DENSE),
    # Layouts and addresses
    "wrong-descriptor-swizzle": Mutation(_SMEM_TILE, "kSwizzle128 = 1 << 30", "kSwizzle128 = 2u << 30", _DENSE),
    "wrong-stmatrix-swizzle": Mutation(_SMEM_TILE, "^ get_lane_index() % 8) * 16", "^ get_lane_index() % 4) * 16", _DENSE),
    "wrong-cp-async-swizzle": Mutation(_SMEM_TILE, "byte % 128 ^ row % 8 * 16", "byte % 128 ^ row % 4 * 16", _DENSE, "sm_80"),
    "wrong-tma-coordinate": Mutation("arch/sm90/tma.cuh", "end = start + length;", "end = start + length + 1;", _GEMM),
    "store-past-the-end": Mutation("attention/forward_epilogue.cuh", "token < destination.token_count;", "token <= destination.token_count;", _DENSE),
    # Arithmetic and masks
    "wrong-softmax-sign": Mutation("attention/softmax.cuh", "scale, -shifts[thread_row]", "scale, shifts[thread_row]", _DENSE),
    "wrong-delta-sign": Mutation("attention/backward/score_gradients.cuh", "d_p.values[i] - delta.get", "d_p.values[i] + delta.get", _DENSE),
    "mask-off-by-one": Mutation("attention/mask_bounds.cuh", "queries.end + max_diagonal}", "queries.end + max_diagonal + 1}", _DENSE),
    "mask-read-from-head-0": Mutation("attention/compute_block_mask.cuh", "params.evaluated_head_count;", "params.mask_count > 1 ? params.heads_per_mask : 1;", _MASK_BY_HEAD),
    "no-output-residual": Mutation("attention/out_residual.cuh", "+ residual * (1", "+ 0 * residual * (1", "numerics/test_accuracy.py::test_gradient_error_is_within_twice_that_of_jax[64-sink]"),
    "fp8-operands-swapped": Mutation("common/fragment.cuh", "pack_fp8(v[0], v[1], v[4], v[5])", "pack_fp8(v[0], v[4], v[1], v[5])", "numerics/test_attention_options.py::test_fp8[128-block0-301-False]", "sm_89"),
}
# fmt: on
