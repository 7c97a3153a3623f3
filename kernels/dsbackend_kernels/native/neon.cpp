// The kernels on 64-bit Arm.
#define DSBACKEND_LANES 4
#define DSBACKEND_MODULE _neon

#include <arm_neon.h>

#include "native/types.h"

INLINE Bits load_shorts(const void* from) { return (Bits)vmovl_u16(vld1_u16((const uint16_t*)from)); }
INLINE void store_shorts(void* to, Bits x) { vst1_u16((uint16_t*)to, vmovn_u32((uint32x4_t)x)); }
INLINE Vec load_halves(const void* from) {
  return (Vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t*)from)));
}
INLINE void store_halves(void* to, Vec x) {
  vst1_u16((uint16_t*)to, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)x)));
}
INLINE Vec at_least(Vec x, float low) { return (Vec)vmaxq_f32((float32x4_t)x, vdupq_n_f32(low)); }
INLINE Vec at_most(Vec x, float high) { return (Vec)vminq_f32((float32x4_t)x, vdupq_n_f32(high)); }
INLINE Vec square_root(Vec x) { return (Vec)vsqrtq_f32((float32x4_t)x); }
INLINE float sum_lanes(Vec x) { return vaddvq_f32((float32x4_t)x); }

#include "native/module.h"
