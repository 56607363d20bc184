// What every kernel uses: 16-bit storage, vector loads, index arithmetic and scalar functions.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

// Neighboring elements that move in one instruction, or in two if they exceed 128 bits.
template <class T, int Width>
struct alignas(sizeof(T) * Width < 16 ? sizeof(T) * Width : 16) Pack {
  T lanes[Width];
};

// Half values are widened when they are loaded, and rounded once when they are stored.
template <class T>
__device__ inline T widen(T value) { return value; }
__device__ inline float widen(__half value) { return __half2float(value); }
__device__ inline float widen(__nv_bfloat16 value) { return __bfloat162float(value); }

template <class T>
using Wide = decltype(widen(T()));

template <class T>
__device__ inline T narrow(Wide<T> value) { return value; }
template <>
__device__ inline __half narrow<__half>(float value) { return __float2half_rn(value); }
template <>
__device__ inline __nv_bfloat16 narrow<__nv_bfloat16>(float value) {
  return __float2bfloat16_rn(value);
}

// CuPy compiles with flush-to-zero, under which a plain cast loses float32's subnormals. The
// statistics of a tensor are taken in float64, and must count them.
__device__ inline double to_double(float value) {
  const unsigned bits = __float_as_uint(value);
  if (bits & 0x7F800000) return value;
  const double magnitude = (bits & 0x007FFFFF) * 0x1p-149;
  return bits >> 31 ? -magnitude : magnitude;
}

// A GPU has no integer division, so the host turns a divisor into a multiplication and a shift
// (Granlund and Montgomery, 1994). That is exact for numbers below 2^31.
struct Divisor {
  unsigned value, multiplier, shift;
};

// Takes the innermost coordinate off a position: returns the remainder and leaves the quotient.
__device__ inline unsigned peel(unsigned& position, Divisor length) {
  const unsigned quotient = (__umulhi(position, length.multiplier) + position) >> length.shift;
  const unsigned remainder = position - quotient * length.value;
  position = quotient;
  return remainder;
}

__device__ inline unsigned long long peel(unsigned long long& position, unsigned long long length) {
  const unsigned long long remainder = position % length;
  position /= length;
  return remainder;
}

// Signed overflow is undefined in C++ and wraps in NumPy, so integer arithmetic is unsigned.
__device__ inline unsigned wrapping(int value) { return value; }
__device__ inline unsigned long long wrapping(long long value) { return value; }
template <class T>
__device__ inline T wrapping(T value) { return value; }

__device__ inline float absolute(float value) { return fabsf(value); }
__device__ inline double absolute(double value) { return fabs(value); }
template <class T>
__device__ inline T absolute(T value) { return value < T(0) ? T(0 - wrapping(value)) : value; }

template <class T>
__device__ inline T floor_divide(T dividend, T divisor) {
  if (divisor == 0) return 0;
  if (divisor == T(-1)) return T(0 - wrapping(dividend));
  return dividend / divisor - (dividend % divisor != 0 && (dividend < 0) != (divisor < 0));
}

// NaN and what is out of range become the lowest integer, as in NumPy on x86.
template <class Integer, class Real>
__device__ inline Integer to_integer(Real value) {
  const Integer lowest = Integer(1ull << (8 * sizeof(Integer) - 1));
  return value >= Real(lowest) && value < -Real(lowest) ? Integer(value) : lowest;
}

// 63 random bits: output number `counter` of the SplitMix64 generator seeded with `key`.
__device__ inline long long split_mix(long long key, long long counter) {
  unsigned long long z = wrapping(key) + (wrapping(counter) + 1) * 0x9E3779B97F4A7C15ull;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
  return (z ^ (z >> 31)) >> 1;
}
