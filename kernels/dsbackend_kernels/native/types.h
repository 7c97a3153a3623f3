// The vector types, in the compiler's own vector syntax. The including .cpp file defines DSBACKEND_LANES.
#pragma once

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))

constexpr int kLanes = DSBACKEND_LANES;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));  // Also what a comparison gives.

INLINE Bits as_bits(Vec x) { return (Bits)x; }
INLINE Vec as_floats(Bits x) { return (Vec)x; }
INLINE Vec splat(float x) { return x - Vec{}; }

INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}
