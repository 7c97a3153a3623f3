// rotary. The backward pass is the same with the matrix transposed.
#pragma once

#include "native/rows.h"

inline void rotary(Array q, Array k, Array cos, Array sin, int64_t rows, int64_t dim, bool backward, Array q_out,
                   Array k_out) {
  const int64_t half = dim / 2, positions = cos.size / dim;
  with_dtype(q, [&](auto element) {
    using T = decltype(element);
    const auto rotate = [=](Array x, Array y, int64_t row) {
      const int64_t width = x.size / rows, angles = row % positions * dim;
      const T* in = row_of<T>(x, row, width);
      T* out = row_of<T>(y, row, width);
      for_vectors(0, half, [=](auto place) {
        auto first = place, second = place;
        first.at += angles;
        second.at += angles + half;
        const Vec cos1 = cos.load(first), cos2 = cos.load(second), sin1 = sin.load(first), sin2 = sin.load(second);
        const Vec into_first = backward ? sin2 : -sin1, into_second = backward ? -sin1 : sin2;
        for (int64_t head = 0; head < width; head += dim) {
          prefetch(in, head + 2 * place.at + width);
          const Vec x1 = load(in + head, place), x2 = load(in + head + half, place);
          store(out + head, place, x1 * cos1 + x2 * into_first);
          store(out + head + half, place, x2 * cos2 + x1 * into_second);
        }
      });
    };
    Split(rows, (q.size + k.size) / rows).run([&](int64_t begin, int64_t end, int) {
      for (int64_t row = begin; row < end; ++row) {
        rotate(q, q_out, row);
        rotate(k, k_out, row);
      }
    });
  });
}
