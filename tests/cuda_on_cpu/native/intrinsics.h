// CUDA's built-in functions that the C library and NVIDIA's host headers lack.
#pragma once

namespace emulator {

// Passing through memory keeps the compiler from fusing an operation with the next.
template <class T>
T rounded(T value) {
  volatile T stored = value;
  return stored;
}

// A GPU's conversions saturate.
template <class Integer>
Integer saturate(double value, Integer lowest, Integer highest, Integer if_nan) {
  if (value != value) return if_nan;
  return value <= double(lowest) ? lowest : value >= double(highest) ? highest : Integer(value);
}
inline int to_int(double value) { return saturate(value, -__INT_MAX__ - 1, __INT_MAX__, 0); }
inline unsigned to_unsigned(double value) { return saturate(value, 0u, ~0u, 0u); }
inline long long to_long(double value) {
  constexpr long long lowest = -__LONG_LONG_MAX__ - 1;
  return saturate(value, lowest, __LONG_LONG_MAX__, lowest);
}

}  // namespace emulator

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

inline int __float2int_rn(float x) { return emulator::to_int(rintf(x)); }
inline int __float2int_rz(float x) { return emulator::to_int(x); }
inline int __float2int_rd(float x) { return emulator::to_int(floorf(x)); }
inline int __float2int_ru(float x) { return emulator::to_int(ceilf(x)); }
inline unsigned __float2uint_rn(float x) { return emulator::to_unsigned(rintf(x)); }
inline unsigned __float2uint_rz(float x) { return emulator::to_unsigned(x); }
inline long long __float2ll_rn(float x) { return emulator::to_long(rintf(x)); }
inline long long __float2ll_rz(float x) { return emulator::to_long(x); }
inline int __double2int_rz(double x) { return emulator::to_int(x); }
inline long long __double2ll_rz(double x) { return emulator::to_long(x); }
inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(unsigned x) { return x; }
inline float __ll2float_rn(long long x) { return x; }
inline float __ull2float_rn(unsigned long long x) { return x; }
inline double __ll2double_rn(long long x) { return x; }
inline float __double2float_rn(double x) { return x; }

inline float __fadd_rn(float x, float y) { return emulator::rounded(x) + emulator::rounded(y); }
inline float __fsub_rn(float x, float y) { return emulator::rounded(x) - emulator::rounded(y); }
inline float __fmul_rn(float x, float y) { return emulator::rounded(x * y); }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return 1 / sqrt(double(x)); }
inline double __dadd_rn(double x, double y) { return emulator::rounded(x) + emulator::rounded(y); }
inline double __dsub_rn(double x, double y) { return emulator::rounded(x) - emulator::rounded(y); }
inline double __dmul_rn(double x, double y) { return emulator::rounded(x * y); }
inline double __ddiv_rn(double x, double y) { return x / y; }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }
inline double __dsqrt_rn(double x) { return sqrt(x); }

// Macros, because the C library declares some of these names for itself. The fast versions are
// approximate on a GPU, and accurate here.
#define rsqrtf(x) __frsqrt_rn(x)
#define rsqrt(x) (1 / sqrt(x))
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __sincosf sincosf
#define __fdividef __fdiv_rn
#define fdividef __fdiv_rn
#define sinpif(x) float(sin(M_PI * (x)))
#define cospif(x) float(cos(M_PI * (x)))
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }
inline float normcdff(float x) { return normcdf(x); }

// As in CUDA, the float versions ignore a NaN.
template <class A, class B, class Result = decltype(A() + B())>
Result min(A a, B b) {
  if constexpr (std::is_floating_point_v<Result>) return fmin(Result(a), Result(b));
  return Result(a) < Result(b) ? a : b;
}
template <class A, class B, class Result = decltype(A() + B())>
Result max(A a, B b) {
  if constexpr (std::is_floating_point_v<Result>) return fmax(Result(a), Result(b));
  return Result(a) > Result(b) ? a : b;
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __mulhi(int x, int y) { return static_cast<long long>(x) * y >> 32; }
inline unsigned __umulhi(unsigned x, unsigned y) { return static_cast<size_t>(x) * y >> 32; }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
  return static_cast<unsigned __int128>(x) * y >> 64;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (static_cast<size_t>(high) << 32 | low) << (shift & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (static_cast<size_t>(high) << 32 | low) >> (shift & 31);
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  size_t bytes = static_cast<size_t>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

template <class T>
T __ldg(const T* pointer) {
  return *pointer;
}
#define __ldca __ldg
#define __ldcg __ldg
#define __ldcs __ldg

// One thread runs at a time, so every update is atomic and every write is visible.
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}
inline void __trap() { emulator::fail("__trap()"); }

#define EMULATOR_ATOMIC(name, update)                \
  template <class T>                                 \
  T name(T* pointer, std::common_type_t<T> value) {  \
    T old = *pointer;                                \
    *pointer = update;                               \
    return old;                                      \
  }
EMULATOR_ATOMIC(atomicAdd, old + value)
EMULATOR_ATOMIC(atomicSub, old - value)
EMULATOR_ATOMIC(atomicMin, min(old, value))
EMULATOR_ATOMIC(atomicMax, max(old, value))
EMULATOR_ATOMIC(atomicAnd, old & value)
EMULATOR_ATOMIC(atomicOr, old | value)
EMULATOR_ATOMIC(atomicXor, old ^ value)
EMULATOR_ATOMIC(atomicExch, value)

template <class T>
T atomicCAS(T* pointer, std::common_type_t<T> expected, std::common_type_t<T> value) {
  T old = *pointer;
  if (old == expected) *pointer = value;
  return old;
}
