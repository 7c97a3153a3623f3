// The kernels on any CPU: no intrinsics, only what the compiler makes of four-lane vectors.
#define DSBACKEND_LANES 4
#define DSBACKEND_MODULE _portable

#include <cmath>

#include "native/types.h"

typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

INLINE Bits load_shorts(const void* from) {
  Shorts shorts;
  std::memcpy(&shorts, from, sizeof shorts);
  return __builtin_convertvector(shorts, Bits);
}

INLINE void store_shorts(void* to, Bits x) {
  const Shorts shorts = __builtin_convertvector(x, Shorts);
  std::memcpy(to, &shorts, sizeof shorts);
}

constexpr uint32_t kExponentShift = (127 - 15) << 23;  // From a half's exponent bias to a float's.

inline Vec load_halves(const void* from) {
  const Bits half = load_shorts(from), magnitude = half & 0x7FFF;
  const Bits subnormal = as_bits(__builtin_convertvector((Ints)magnitude, Vec) * 0x1p-24f);
  const Bits normal = (magnitude << 13) + kExponentShift, not_finite = (magnitude << 13) | 0x7F800000;
  const Bits value = magnitude < 0x400 ? subnormal : (magnitude < 0x7C00 ? normal : not_finite);
  return as_floats(value | (half & 0x8000) << 16);
}

inline void store_halves(void* to, Vec x) {
  const Bits magnitude = as_bits(x) & 0x7FFFFFFF;
  // Floats near 0.5 are spaced like subnormal halves, so the addition does the rounding.
  const Bits subnormal = as_bits(as_floats(magnitude) + 0.5f) - as_bits(splat(0.5f));
  const Bits normal = (magnitude - kExponentShift + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const Bits not_finite = magnitude > 0x7F800000 ? Bits{} + 0x7E00 : Bits{} + 0x7C00;
  const Vec size = as_floats(magnitude);
  const Bits value = size < 0x1p-14f ? subnormal : (size < 0x1p16f ? normal : not_finite);
  store_shorts(to, value | (as_bits(x) >> 16 & 0x8000));
}

INLINE Vec at_least(Vec x, float low) { return x < low ? splat(low) : x; }
INLINE Vec at_most(Vec x, float high) { return x > high ? splat(high) : x; }
INLINE Vec square_root(Vec x) { return Vec{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])}; }
INLINE float sum_lanes(Vec x) { return (x[0] + x[2]) + (x[1] + x[3]); }

#include "native/module.h"
