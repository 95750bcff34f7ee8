// Selects the backend's GEMM mainloop, which defines `run_gemm_with_epilogue` and kGemmSmemBytes.
#pragma once

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "gemm/sm90_epilogue.cuh"
#else
#include "gemm/sm80_mainloop.cuh"
#endif
