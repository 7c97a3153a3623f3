// Vector functions, accurate to about one unit in the last place of an fp32. All pass NaN on.
#pragma once

#include "native/types.h"

INLINE Vec magnitude(Vec x) { return as_floats(as_bits(x) & 0x7FFFFFFF); }

// Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits, here with the exponent bias.
constexpr float kRounder = 0x1.8p23f + 127;

// e^x. It reaches exactly 0 and inf a little before fp32 does.
INLINE Vec exponential(Vec x) {
  x = at_most(at_least(x, -88), 89);
  // x = n ln 2 + r.
  const Vec shifted = x * 1.44269504f + kRounder;
  const Vec n = shifted - kRounder;
  const Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  // A minimax polynomial for e^r, where |r| <= ln(2) / 2.
  Vec p = r * 1.38368275e-3f + 8.37481115e-3f;
  p = p * r + 4.16682251e-2f;
  p = p * r + 1.66664198e-1f;
  p = p * r + 4.99999911e-1f;
  p = p * r + 1.0f;
  p = p * r + 1.0f;
  return p * as_floats(as_bits(shifted) << 23);
}

// A function's value and its derivative. The compiler drops whichever is not used.
struct Curve { Vec value, slope; };

INLINE Curve sigmoid(Vec x) {
  const Vec value = 1 / (1 + exponential(-x));
  return {value, value - value * value};
}

// 2^x for x <= 0, in fewer steps than `exponential`.
INLINE Vec falling_power_of_two(Vec x) {
  x = at_least(x, -127);
  const Vec shifted = x + kRounder;
  const Vec r = x - (shifted - kRounder);
  const Vec p = ((((r * 0.00132647271f + 0.00967151265f) * r + 0.0555073374f) * r + 0.240222421f) * r + 0.693146978f) * r + 1.0f;
  return p * as_floats(as_bits(shifted) << 23);
}

// The standard normal distribution, by formula 7.1.26 of Abramowitz and Stegun. Its absolute error is about 1e-7.
INLINE Curve normal_cdf(Vec x) {
  const Vec t = 1 / (1 + magnitude(x) * (0.3275911f * 0.70710678f));
  const Vec e = falling_power_of_two(x * x * (-0.5f * 1.44269504f));
  const Vec p = (((t * 0.5307027145f - 0.7265760135f) * t + 0.7107068705f) * t - 0.142248368f) * t + 0.127414796f;
  const Vec tail = p * (t * e);
  return {x >= 0 ? 1 - tail : tail, e * 0.39894228f};
}

// tanh, with a series near zero, where the quotient would cancel.
INLINE Curve hyperbolic_tangent(Vec x) {
  const Vec size = magnitude(x), square = x * x, e = exponential(size * -2);
  const Vec series = (((square * (62.f / 2835) - 17.f / 315) * square + 2.f / 15) * square - 1.f / 3) * square * x + x;
  const Vec quotient = (1 - e) / (1 + e);
  const Vec value = size < 0.25f ? series : (x < 0 ? -quotient : quotient);
  return {value, 1 - value * value};
}
