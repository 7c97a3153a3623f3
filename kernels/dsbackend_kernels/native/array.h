// Loading and storing vectors of any float dtype. Arithmetic is always in fp32.
#pragma once

#include <algorithm>

#include "native/types.h"

struct BFloat16 { uint16_t bits; };
struct Half { uint16_t bits; };

// A place in an array: a whole vector, or the few elements at the end. Missing lanes read as zero.
struct Whole { int64_t at; };
struct Tail { int64_t at; int count; };

// Calls `body` with a Whole or a Tail, so it takes `auto`.
template <class Body>
INLINE void for_vectors(int64_t begin, int64_t end, Body body) {
  int64_t at = begin;
  for (; at + kLanes <= end; at += kLanes) body(Whole{at});
  if (at < end) body(Tail{at, int(end - at)});
}

// `x`, with `filler` in the lanes that lie past the end.
INLINE Vec fill_missing(Vec x, Whole, float) { return x; }
INLINE Vec fill_missing(Vec x, Tail place, float filler) { return lane_numbers() < place.count ? x : splat(filler); }

INLINE Vec load(const float* data, Whole place) {
  Vec x;
  std::memcpy(&x, data + place.at, sizeof x);
  return x;
}
INLINE Vec load(const BFloat16* data, Whole place) { return as_floats(load_shorts(data + place.at) << 16); }
INLINE Vec load(const Half* data, Whole place) { return load_halves(data + place.at); }

INLINE void store(float* data, Whole place, Vec x) { std::memcpy(data + place.at, &x, sizeof x); }
INLINE void store(Half* data, Whole place, Vec x) { store_halves(data + place.at, x); }
INLINE void store(BFloat16* data, Whole place, Vec x) {
#if defined(__AVX512BF16__)  // One instruction for eight. It makes denormals (below 1e-38) zero.
  const __m256bh rounded = _mm512_cvtneps_pbh(x);
  std::memcpy(data + place.at, &rounded, sizeof rounded);
#else
  const Bits nearest_even = (as_bits(x) + 0x7FFF + (as_bits(x) >> 16 & 1)) >> 16;
  store_shorts(data + place.at, x == x ? nearest_even : Bits{} + 0x7FC0);
#endif
}

template <class T>
__attribute__((noinline)) Vec load(const T* data, Tail place) {
  T padded[kLanes] = {};
  std::memcpy(padded, data + place.at, place.count * sizeof(T));
  return load(padded, Whole{0});
}

template <class T>
__attribute__((noinline)) void store(T* data, Tail place, Vec x) {
  T padded[kLanes];
  store(padded, Whole{0}, x);
  std::memcpy(data + place.at, padded, place.count * sizeof(T));
}

typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
typedef uint16_t Pairs __attribute__((vector_size(2 * kLanes)));

// Through 16 bits, because GCC makes scalar code of a conversion that takes two steps.
INLINE Bits load_bytes(const uint8_t* from) {
  Bytes bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  const Pairs pairs = __builtin_convertvector(bytes, Pairs);
  return load_shorts(&pairs);
}

INLINE void store_low_bytes(uint8_t* to, Bits x) {
  Pairs pairs;
  store_shorts(&pairs, x & 0xFF);
  const Bytes bytes = __builtin_convertvector(pairs, Bytes);
  std::memcpy(to, &bytes, sizeof bytes);
}

// Four lanes at a time, because GCC makes scalar code of a loop over all of them.
INLINE int32_t largest_lane(Ints x) {
  typedef int32_t Four __attribute__((vector_size(16)));
  Four fours[kLanes / 4];
  std::memcpy(fours, &x, sizeof x);
  Four largest = fours[0];
#pragma GCC unroll 4
  for (int part = 1; part < kLanes / 4; ++part) largest = fours[part] > largest ? fours[part] : largest;
  const Four swapped = {largest[2], largest[3], largest[0], largest[1]};
  largest = swapped > largest ? swapped : largest;
  return std::max<int32_t>(largest[0], largest[1]);
}

template <class T>
INLINE Vec round_trip(Vec x) {
  T stored[kLanes];
  store(stored, Whole{0}, x);
  return load(stored, Whole{0});
}

// A prefetch past the end is harmless; only a pointer there would not be.
template <class T>
INLINE void prefetch(const T* data, int64_t at) { __builtin_prefetch((const void*)(uintptr_t(data) + at * sizeof(T))); }

// How many elements ahead to prefetch. The hardware's own prefetchers stop at every page.
constexpr int64_t kAhead = 512;

// A load from data that is read once, in order.
template <class T, class Place>
INLINE Vec stream(const T* data, Place place) {
  prefetch(data, place.at + kAhead);
  return load(data, place);
}

enum class DType { kFloat, kBFloat16, kHalf, kOther };

// A contiguous tensor, or None. Choosing the dtype at each access costs a predictable branch, which a kernel that waits
// for memory does not notice, and saves building it for every mix of dtypes.
struct Array {
  void* data = nullptr;
  int64_t size = 0;
  DType dtype = DType::kOther;

  explicit operator bool() const { return data != nullptr; }

  template <class T>
  INLINE T* as() const { return static_cast<T*>(data); }

  template <class Place>
  INLINE Vec load(Place place) const {
    if (dtype == DType::kFloat) return ::load(as<float>(), place);
    return dtype == DType::kBFloat16 ? ::load(as<BFloat16>(), place) : ::load(as<Half>(), place);
  }

  template <class Place>
  INLINE void store(Place place, Vec x) const {
    if (dtype == DType::kFloat) return ::store(as<float>(), place, x);
    return dtype == DType::kBFloat16 ? ::store(as<BFloat16>(), place, x) : ::store(as<Half>(), place, x);
  }

  // What `load` would give after a `store` of `x`.
  INLINE Vec rounded(Vec x) const {
    if (dtype == DType::kFloat) return x;
    return dtype == DType::kBFloat16 ? round_trip<BFloat16>(x) : round_trip<Half>(x);
  }

  template <class Place>
  INLINE void prefetch(Place place) const {
    ::prefetch(as<char>(), (place.at + kAhead) << (dtype == DType::kFloat ? 2 : 1));
  }
};

// For kernels that are bound by arithmetic: builds `body` once per dtype, and passes it a value of the element type.
template <class Body>
INLINE void with_dtype(const Array& array, Body body) {
  if (array.dtype == DType::kFloat) return body(float{});
  return array.dtype == DType::kBFloat16 ? body(BFloat16{}) : body(Half{});
}
