// The CUDA built-ins that the kernels use, implemented for g++. `scheduler.cpp` runs the kernels.

struct Index {
  unsigned x;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern void* harness_shared;
// Barriers. Each returns the values contributed by all threads of the warp or block.
const unsigned long long* harness_sync_warp(unsigned mask, unsigned long long value, int line);
int harness_sync_block(int vote, int line);
}

#ifndef SCHEDULER
#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define OPAQUE(pointer)
#define OPAQUE_INT(number)
#define make_opaque(value) (value)
#define memcpy __builtin_memcpy
#define DYNAMIC_SHARED(name) void* name = harness_shared

template <class T>
T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
T max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
T __ldg(const T* address) {
  return *address;
}
inline float fabs(float x) { return __builtin_fabsf(x); }
inline double fabs(double x) { return __builtin_fabs(x); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
inline double fmin(double a, double b) { return __builtin_fmin(a, b); }
inline double fmax(double a, double b) { return __builtin_fmax(a, b); }
inline double sqrt(double x) { return __builtin_sqrt(x); }
inline double log(double x) { return __builtin_log(x); }
inline double log10(double x) { return __builtin_log10(x); }
inline double exp(double x) { return __builtin_exp(x); }
inline float exp10f(float x) { return __builtin_exp10f(x); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __double2hiint(double x) { return __builtin_bit_cast(long long, x) >> 32; }
inline double __hiloint2double(unsigned high, unsigned low) {
  return __builtin_bit_cast(double, (unsigned long long)high << 32 | low);
}
inline void add_if(bool condition, unsigned& sum, unsigned term) { sum += condition ? term : 0; }
inline int dot_bytes(unsigned bytes, unsigned weights, int start) {
  for (int shift = 0; shift < 32; shift += 8) start += int(bytes >> shift & 255) * (signed char)(weights >> shift);
  return start;
}
inline int dot_halves(unsigned halves, unsigned weights) {
  return int(halves & 0xffff) * (signed char)weights + int(halves >> 16) * (signed char)(weights >> 8);
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int k = 0; k < 4; k++) result |= unsigned(bytes >> 8 * (selector >> 4 * k & 7) & 255) << 8 * k;
  return result;
}
inline unsigned __vminu2(unsigned a, unsigned b) { return min(a >> 16, b >> 16) << 16 | min(a & 0xffff, b & 0xffff); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline void atomicMax(int* address, int value) { *address = max(*address, value); }
template <class T>
T atomicAdd(T* address, T value) {
  return (*address += value) - value;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << (shift & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> (shift & 31);
}

template <class T>
T harness_shuffle(unsigned mask, T value, int lane, int line) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  const unsigned long long* values = harness_sync_warp(mask, bits, line);
  if (lane >= 0) __builtin_memcpy(&value, values + lane, sizeof value);
  return value;
}

inline unsigned harness_ballot(unsigned mask, bool vote, int line) {
  const unsigned long long* values = harness_sync_warp(mask, vote, line);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; lane++) bits |= values[lane] << lane;
  return bits;
}

#define __syncthreads() harness_sync_block(0, __LINE__)
#define __syncthreads_or(vote) harness_sync_block(vote, __LINE__)
#define __ballot_sync(mask, vote) harness_ballot(mask, vote, __LINE__)
#define __syncwarp() harness_sync_warp(~0u, 0, __LINE__)
#define __shfl_xor_sync(mask, value, bits) harness_shuffle(mask, value, threadIdx.x % 32 ^ (bits), __LINE__)
#define __shfl_sync(mask, value, lane) harness_shuffle(mask, value, (lane) & 31, __LINE__)
#define __shfl_up_sync(mask, value, delta) harness_shuffle(mask, value, int(threadIdx.x % 32) - (delta), __LINE__)
#endif
