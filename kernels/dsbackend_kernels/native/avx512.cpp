// The kernels on AVX-512. Each instruction set supplies these few primitives; the rest is shared.
#define DSBACKEND_LANES 16
#ifndef DSBACKEND_MODULE
#define DSBACKEND_MODULE _avx512
#endif

// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "native/types.h"

INLINE Bits load_shorts(const void* from) {
  return (Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from));
}
INLINE void store_shorts(void* to, Bits x) { _mm256_storeu_si256((__m256i*)to, _mm512_cvtepi32_epi16((__m512i)x)); }
INLINE Vec load_halves(const void* from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from)); }
INLINE void store_halves(void* to, Vec x) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
INLINE Vec at_least(Vec x, float low) { return _mm512_max_ps(splat(low), x); }  // These keep a NaN in x.
INLINE Vec at_most(Vec x, float high) { return _mm512_min_ps(splat(high), x); }
INLINE Vec square_root(Vec x) { return _mm512_sqrt_ps(x); }
INLINE float sum_lanes(Vec x) { return _mm512_reduce_add_ps(x); }

#include "native/module.h"
