// Declares NVRTC's built-in names, so that clangd can parse the kernels as C++ without a CUDA toolkit.
#pragma once

#define __CUDACC__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))

// clang-format off
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
struct int4 { int x, y, z, w; };
struct uint2 { unsigned x, y; };
struct uint3 { unsigned x, y, z; };
struct uint4 { unsigned x, y, z, w; };
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;

template <class A, class B> constexpr auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> constexpr auto max(A a, B b) { return a < b ? b : a; }
template <class T> T __ldg(const T*);
template <class T> T __ldcg(const T*);
template <class T> T __ldcs(const T*);
template <class T, class U> T atomicAdd(T*, U);
template <class T, class U> T atomicMax(T*, U);
template <class T, class U> T atomicMin(T*, U);
template <class T, class U> T atomicOr(T*, U);
template <class T> unsigned __match_any_sync(unsigned, T);
template <class T> T __shfl_sync(unsigned, T, int, int = 32);
template <class T> T __shfl_up_sync(unsigned, T, int, int = 32);
template <class T> T __shfl_down_sync(unsigned, T, int, int = 32);
template <class T> T __shfl_xor_sync(unsigned, T, int, int = 32);
template <class T> T __reduce_add_sync(unsigned, T);
template <class T> T __reduce_and_sync(unsigned, T);
template <class T> T __reduce_max_sync(unsigned, T);
template <class T> T __reduce_min_sync(unsigned, T);
template <class T> T __reduce_or_sync(unsigned, T);
// clang-format on

void __syncthreads(), __syncwarp(unsigned = ~0u), __trap(), __sincosf(float, float*, float*);
int __syncthreads_or(int), __all_sync(unsigned, int), __any_sync(unsigned, int), __float_as_int(float);
int __clz(int), __clzll(long long), __ffs(int), __popc(unsigned), __popcll(unsigned long long), abs(int);
unsigned __activemask(), __ballot_sync(unsigned, int), __float_as_uint(float), __umulhi(unsigned, unsigned);
unsigned __byte_perm(unsigned, unsigned, unsigned), __funnelshift_lc(unsigned, unsigned, unsigned);
long long __float2ll_rn(float), clock(), clock64();
unsigned long __cvta_generic_to_local(const void*), __cvta_generic_to_shared(const void*);
float __int_as_float(int), __uint_as_float(unsigned), __frcp_rn(float), __fdividef(float, float);
float __fadd_rn(float, float), __fmul_rn(float, float), __fsub_rn(float, float);
float __cosf(float), __sinf(float), __expf(float), __logf(float), __log2f(float);
float fabsf(float), fmaxf(float, float), fminf(float, float), fmaf(float, float, float);
float acosf(float), acoshf(float), asinf(float), asinhf(float), atanf(float), atanhf(float), cbrtf(float);
float coshf(float), erfcf(float), erff(float), expm1f(float), log1pf(float), rintf(float), rsqrtf(float);
float sinhf(float), sqrtf(float), tanhf(float), atan2f(float, float), powf(float, float);
