// The interface of the main backward kernels, sm80.cuh and sm90.cuh, whose tiles are KV blocks.
#pragma once

#include "attention/interfaces/backward.cuh"

namespace jax_flash {

using BiasElement = config::bias_element;                              // The type of a staged bias.
constexpr bool kUsesRelativeTable = config::uses_relative_table;       // See relative_position_table.cuh.
constexpr bool kUsesFixedPointAccum = config::uses_fixed_point_accum;  // See array_gradient.cuh.
constexpr bool kHasDqAccum = config::has_dq_accum;  // On sm80, some sequence has more than one KV block.

// These are `BackwardKernelConfig` in configs.py. The sm80 kernel computes all gradients, and ignores the
// rest.
constexpr bool kComputesDqDk = config::computes_dq_dk;
constexpr bool kComputesDv = config::computes_dv;
constexpr int kQueryStageCount = config::query_stage_count;   // Pipeline stages of Q and the row statistics.
constexpr int kDOutStageCount = config::d_out_stage_count;    // Pipeline stages of dO.
constexpr bool kStagesDq = config::stages_dq;                 // dQ reaches dq_accum through shared memory.
constexpr bool kIssuesDqFirst = config::issues_dq_first;      // The dQ wgmma precedes the dK wgmma.
constexpr bool kKeysInRegisters = config::keys_in_registers;  // K is a register operand of S.T.
constexpr bool kValuesInRegisters = config::values_in_registers;  // V is a register operand of dP.T.
constexpr bool kUsesPingpong = config::uses_pingpong;  // The warpgroups issue S.T and dP.T in alternation.
constexpr int kConsumerRegisterCount = config::consumer_register_count;  // Per thread.

struct Params : BiasParams, BackwardParams, ModParams {
  TmaOperand<Element> q, d_out;  // [batch * q_length, head_count, kHeadDim or kValueDim]
  TmaOperand<Element> k, v;      // [batch * kv_length, kv_head_count, kHeadDim or kValueDim]
  BATCH_STRIDES(q_batch);
  BATCH_STRIDES(d_out_batch);
  BATCH_STRIDES(k_batch);
  BATCH_STRIDES(v_batch);
  Element *dk, *dv;  // Shaped like `k` and `v`.
  float* dkv_accum;  // If split_count > 1, [batch, kv_head_count, tile_count, kBlockKeys * kDkvColumns]
  int kv_head_count;
  int split_count;              // The work tiles among which one GQA group's heads are divided.
  int heads_per_split;          // head_count / kv_head_count / split_count
  int batch_head_count;         // batch * kv_head_count * split_count
  int batch_heads_per_section;  // See tile_order.cuh.
  int heads_outermost;          // On sm90, a tile finishes one head before it starts the next.
  int is_deterministic;         // KV blocks add to dq_accum in the order of their keys.
  int tile_counter_index;       // The position of this launch's tile counter in `counters`.
  int dkv_semaphore_index;      // The position of its first dK/dV semaphore.

  // These are for the gradients of captured arrays.
  int vmap_size;               // The product of the vmap axes.
  int is_measuring;            // This launch only finds the fixed-point scales.
  int bias_gradient_shape[4];  // A staged bias's [batch, heads, keys / 16, queries / 8].
};

}  // namespace jax_flash
