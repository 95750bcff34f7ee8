// Kernel: the dense attention forward pass on sm90, in 16 bits. It is persistent and warp-specialized.
//
// Warp roles:
//   Consumers   kWarpgroupCount warpgroups of 64 query rows each: sm90_mainloop.cuh.
//   Producer 0  Claims work tiles, publishes them to the queue, and loads K.
//   Producer 1  Loads V.
//   Producer 2  Loads Q.
//   Producer 3  Loads a dense bias, if kBiasStageCount > 0.
//
// Each producer is one elected thread that issues TMA loads: sm90_producer.cuh. K and V have kStageCount
// pipeline stages, and Q has kQueryStageCount per consumer warpgroup. The pipelines run on across tiles.
#pragma once

#include "attention/forward/interface.cuh"
#include "attention/forward/sm90_mainloop.cuh"
#include "attention/forward/sm90_producer.cuh"

namespace jax_flash {

INLINE void run(const Params& params) { run_forward<ForwardMainloopSm90>(params); }

}  // namespace jax_flash
