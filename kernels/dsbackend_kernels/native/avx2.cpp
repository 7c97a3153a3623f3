// The kernels on AVX2 with FMA and F16C.
#define DSBACKEND_LANES 8
#define DSBACKEND_MODULE _avx2

#include <immintrin.h>

#include "native/types.h"

INLINE Bits load_shorts(const void* from) { return (Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from)); }
INLINE void store_shorts(void* to, Bits x) {
  const __m128i low = _mm256_castsi256_si128((__m256i)x), high = _mm256_extracti128_si256((__m256i)x, 1);
  _mm_storeu_si128((__m128i*)to, _mm_packus_epi32(low, high));
}
INLINE Vec load_halves(const void* from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)); }
INLINE void store_halves(void* to, Vec x) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
INLINE Vec at_least(Vec x, float low) { return _mm256_max_ps(splat(low), x); }
INLINE Vec at_most(Vec x, float high) { return _mm256_min_ps(splat(high), x); }
INLINE Vec square_root(Vec x) { return _mm256_sqrt_ps(x); }
INLINE float sum_lanes(Vec x) {
  const __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

#include "native/module.h"
