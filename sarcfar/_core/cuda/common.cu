// Shared by every kernel. Sources have no #include: `build.py` joins them and defines their macros.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef signed char i8;
typedef long long i64;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__

// The test harness has no PTX and provides its own definitions of these.
#ifndef DYNAMIC_SHARED
#define DYNAMIC_SHARED(name) extern __shared__ uint4 name[]
// Optimization barriers: they hide a value's derivation where exploiting it would cost instructions.
#define OPAQUE(pointer) asm volatile("" : "+l"(pointer))
#define OPAQUE_INT(value) asm volatile("" : "+r"(value))
INLINE u32 make_opaque(u32 word) {
  asm("" : "+r"(word));
  return word;
}
INLINE float make_opaque(float value) {
  asm("" : "+f"(value));
  return value;
}

// Returns `start` plus the dot product of four unsigned `bytes` and four signed bytes of `weights`.
INLINE int dot_bytes(u32 bytes, u32 weights, int start) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(start) : "r"(bytes), "r"(weights));
  return start;
}

// Returns the dot product of two unsigned 16-bit `halves` and the two low signed bytes of `weights`.
INLINE int dot_halves(u32 halves, u32 weights) {
  int sum;
  asm("dp2a.lo.u32.s32 %0, %1, %2, 0;" : "=r"(sum) : "r"(halves), "r"(weights));
  return sum;
}

// One predicated instruction, where the compiler would add and then select.
INLINE void add_if(bool condition, u32& sum, u32 term) {
  asm("{.reg .pred p; setp.ne.u32 p, %1, 0; @p add.u32 %0, %0, %2;}"
      : "+r"(sum)
      : "r"(u32(condition)), "r"(term));
}
#endif

constexpr u32 ALL_LANES = 0xffffffffu;

template <class T>
constexpr bool IS_INTEGER = T(0.5) == T(0);

template <bool FIRST, class A, class B>
struct TypeSelector {
  using Type = A;
};
template <class A, class B>
struct TypeSelector<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Conditional = typename TypeSelector<FIRST, A, B>::Type;

constexpr __device__ int round_up(int value, int step) { return (value + step - 1) / step * step; }

// Images of any layout. Strides are in bytes; one image's stride needs 64 bits, the others fit in 32.
struct Stack {
  char* data;
  i64 image_stride;
  int row_stride;
  int col_stride;
};

INLINE char* locate_pixel(const Stack& stack, u32 image, int y, int x) {
  return stack.data + image * stack.image_stride + (i64)y * stack.row_stride + (i64)x * stack.col_stride;
}

template <class T>
INLINE T load_value(const char* address) {
  return __ldg((const T*)address);
}

// A vector for one load or store. Its address must be a multiple of its size.
template <class T, int COUNT>
struct alignas(COUNT * sizeof(T)) Pack {
  T values[COUNT];
};

// The built-in unsigned type of size BYTES.
template <int BYTES>
using Words = Conditional<BYTES <= 2, Conditional<BYTES == 1, u8, u16>,
                          Conditional<BYTES == 4, u32, Conditional<BYTES == 8, u64, uint4>>>;

// Stores `value` at an address in shared memory that is a multiple of its size.
template <class T>
INLINE void store_shared(void* address, const T& value) {
  *(T*)address = value;
}

#ifdef __CUDA_ARCH__
// NVRTC 13.2 splits the generic form into four 4-byte stores, each with a four-way bank conflict.
INLINE void store_shared(void* address, const uint4& value) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(u32(__cvta_generic_to_shared(address))),
               "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}
#endif

// Inclusive prefix sum over the lanes of a warp.
template <class T>
INLINE T scan_warp(T value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const T preceding = __shfl_up_sync(ALL_LANES, value, step);
    if (int(threadIdx.x % 32) >= step) value += preceding;
  }
  return value;
}

#ifdef __CUDA_ARCH__
INLINE u32 scan_warp(u32 value) {  // The shuffle's predicate says whether the source lane exists.
#pragma unroll
  for (int step = 1; step < 32; step *= 2)
    asm volatile(
        "{.reg .b32 earlier; .reg .pred exists; shfl.sync.up.b32 earlier|exists, %0, %1, 0, 0xffffffff;"
        " @exists add.u32 %0, %0, earlier;}"
        : "+r"(value)
        : "r"(step));
  return value;
}
#endif

template <class T>
INLINE T sum_warp(T value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}
#if __CUDA_ARCH__ >= 800
INLINE u32 sum_warp(u32 value) { return __reduce_add_sync(ALL_LANES, value); }
#endif

INLINE bool is_within(int index, int size) { return (u32)index < (u32)size; }

// Bit k is set if first + k is in [0, size).
INLINE u32 get_range_mask(int first, int size) {
  auto get_low_bits = [](int count) { return count >= 32 ? ~0u : count <= 0 ? 0u : (1u << count) - 1; };
  return get_low_bits(size - first) & ~get_low_bits(-first);
}

// The number of indices in [centre - radius, centre + radius] that lie in [0, size).
INLINE int count_overlap(int centre, int radius, int size) {
  return min(centre + radius, size - 1) - max(centre - radius, 0) + 1;
}

INLINE double get_infinity() { return __longlong_as_double(0x7ff0000000000000LL); }
