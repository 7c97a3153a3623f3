// Block quantization. __init__.py describes the records, and reference.py defines the arithmetic.
#pragma once

#include <type_traits>

#include "native/array.h"
#include "native/threads.h"
#include "reductions/cpu.h"

namespace blocks {

constexpr int kRows = 8, kColumns = 16, kSize = kRows * kColumns;
constexpr float kSmallestScale = 0x1p-100f;
constexpr int64_t record_bytes(int bits) { return sizeof(float) + bits * kColumns; }

// Builds `body` once for each width, so that every shift is a constant.
template <int kBits = 2, class Body>
inline void with_bits(int64_t bits, Body body) {
  if (bits == kBits) return body(std::integral_constant<int, kBits>{});
  if constexpr (kBits < 8) with_bits<kBits + 1>(bits, body);
}

template <int kBits>
INLINE void pack(uint8_t* record, const Array values, int64_t start) {
  constexpr int kZero = 1 << (kBits - 1);
  float block[kSize];
  Ints magnitudes{};
  for (int at = 0; at < kSize; at += kLanes) {
    values.prefetch(Whole{start + at});
    const Vec x = values.load(Whole{start + at});
    magnitudes = larger_magnitude(magnitudes, x);
    store(block, Whole{at}, x);
  }
  const int32_t largest_bits = largest_lane(magnitudes);
  float largest;
  std::memcpy(&largest, &largest_bits, sizeof largest);
  std::memcpy(record, &largest, sizeof largest);
  const bool is_usable = largest >= kSmallestScale && largest_bits < 0x7F800000;
  if (!is_usable) std::memset(block, 0, sizeof block);
  const float inverse = is_usable ? (kZero - 1) / largest : 0;

  for (int column = 0; column < kColumns; column += kLanes) {
    Bits pending{};
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits.
      const Vec rounded = load(block, Whole{row * kColumns + column}) * inverse + (0x1.8p23f + kZero);
      const int plane = row * kBits / 8, shift = row * kBits % 8;
      pending |= (as_bits(rounded) & 0xFF) << shift;
      if (shift + kBits >= 8) {
        store_low_bytes(record + sizeof largest + plane * kColumns + column, pending);
        pending >>= 8;
      }
    }
  }
}

template <int kBits>
INLINE void add_unpacked(float* total, const uint8_t* record) {
  constexpr int kZero = 1 << (kBits - 1);
  float largest;
  std::memcpy(&largest, record, sizeof largest);
  for (int column = 0; column < kColumns; column += kLanes) {
    Bits planes[kBits + 1] = {};
#pragma GCC unroll 8
    for (int plane = 0; plane < kBits; ++plane) {
      planes[plane] = load_bytes(record + sizeof largest + plane * kColumns + column);
    }
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const int plane = row * kBits / 8, shift = row * kBits % 8;
      const Bits window = shift + kBits > 8 ? planes[plane] | planes[plane + 1] << 8 : planes[plane];
      const Vec code = __builtin_convertvector((Ints)(window >> shift & (2 * kZero - 1)) - kZero, Vec);
      const Whole place{row * kColumns + column};
      store(total, place, load(total, place) + code * (1.0f / (kZero - 1)) * largest);
    }
  }
}

}  // namespace blocks

inline void quantize(Array packed, Array values, int64_t bits) {
  using namespace blocks;
  Split(values.size / kSize, kSize).run([&](int64_t begin, int64_t end, int) {
    with_bits(bits, [=](auto width) {
      for (int64_t block = begin; block < end; ++block) {
        pack<decltype(width)::value>(packed.as<uint8_t>() + block * record_bytes(bits), values, block * kSize);
      }
    });
  });
}

inline void dequantize(Array out, Array packed, int64_t bits, int64_t count, float scale, Array exact, int64_t exact_index) {
  using namespace blocks;
  const int64_t num_blocks = out.size / kSize;
  Split(num_blocks, kSize * count).run([&](int64_t begin, int64_t end, int) {
    with_bits(bits, [=](auto width) {
      for (int64_t block = begin; block < end; ++block) {
        const int64_t start = block * kSize;
        float total[kSize];
#pragma GCC unroll 32
        for (int at = 0; at < kSize; at += kLanes) store(total, Whole{at}, Vec{});
        for (int64_t term = 0; term < count; ++term) {
          if (term == exact_index) {
            for (int at = 0; at < kSize; at += kLanes) {
              store(total, Whole{at}, load(total, Whole{at}) + exact.load(Whole{start + at}));
            }
          } else {
            const uint8_t* record = packed.as<uint8_t>() + (term * num_blocks + block) * record_bytes(bits);
            add_unpacked<decltype(width)::value>(total, record);
          }
        }
        for (int at = 0; at < kSize; at += kLanes) out.store(Whole{start + at}, load(total, Whole{at}) * scale);
      }
    });
  });
}
