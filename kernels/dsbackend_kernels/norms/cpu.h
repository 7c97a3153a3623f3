// rms_norm and layer_norm (`centre`). A row is read from memory once; further passes find it in the cache.
#pragma once

#include <cmath>

#include "native/rows.h"

// The mean of term(place) over a row.
template <class Term>
INLINE float row_mean(int64_t width, Term term) {
  Vec even{}, odd{};  // Two chains hide some of the latency of the additions.
  int64_t at = 0;
  for (; at + 2 * kLanes <= width; at += 2 * kLanes) {
    even += term(Whole{at});
    odd += term(Whole{at + kLanes});
  }
  for_vectors(at, width, [&](auto place) { even += fill_missing(term(place), place, 0); });
  return sum_lanes(even + odd) / width;
}

inline void norm_forward(Array x, Array residual, Array weight, Array bias, int64_t width, float eps, float offset,
                         bool centre, Array y, Array total, Array stats) {
  PaddedRow scale_row(weight, width, weight ? offset : 1), shift_row(bias, width, 0);
  with_dtype(x, [&](auto element) {
    using T = decltype(element);
    Split(x.size / width, width).run([&](int64_t begin, int64_t end, int) {
      const Vec *scales = scale_row.data(), *shifts = shift_row.data();
      for (int64_t row = begin; row < end; ++row) {
        const T* in = row_of<T>(x, row, width);
        T* out = row_of<T>(y, row, width);
        if (const T* extra = row_of<T>(residual, row, width)) {
          T* sum = row_of<T>(total, row, width);
          for_vectors(0, width, [=](auto place) { store(sum, place, load(in, place) + load(extra, place)); });
          in = sum;  // As rounded, which is what the backward pass will see.
        }
        const float mean = centre ? row_mean(width, [=](auto place) { return load(in, place); }) : 0;
        const float variance = row_mean(width, [=](auto place) {
          const Vec centred = load(in, place) - mean;
          return centred * centred;
        });
        const float inverse = 1 / std::sqrt(variance + eps);
        for_vectors(0, width, [=](auto place) {
          prefetch(in, place.at + width);
          const Vec normal = (load(in, place) - mean) * inverse;
          store(out, place, normal * PaddedRow::at(scales, place) + PaddedRow::at(shifts, place));
        });
        stats.as<float>()[2 * row] = mean;
        stats.as<float>()[2 * row + 1] = inverse;
      }
    });
  });
}

inline void norm_backward(Array grad_y, Array grad_total, Array x, Array weight, Array stats, int64_t width,
                          float offset, bool centre, Array grad_x, Array grad_weight, Array grad_bias) {
  PaddedRow scale_row(weight, width, weight ? offset : 1);
  const Split split(x.size / width, width);
  ColumnSums weight_sums(split, width), bias_sums(split, width);
  with_dtype(x, [&](auto element) {
    using T = decltype(element);
    split.run([&](int64_t begin, int64_t end, int part) {
      const Vec* scales = scale_row.data();
      Vec *weight_sum = weight_sums.recent(part), *bias_sum = grad_bias ? bias_sums.recent(part) : nullptr;
      for (int64_t row = begin; row < end; ++row) {
        const T *in = row_of<T>(x, row, width), *grad = row_of<T>(grad_y, row, width);
        const T* extra = row_of<T>(grad_total, row, width);
        T* out = row_of<T>(grad_x, row, width);
        const float mean = stats.as<float>()[2 * row], inverse = stats.as<float>()[2 * row + 1];

        Vec sum{}, dot{};
        for_vectors(0, width, [=, &sum, &dot](auto place) {
          const Vec normal = (load(in, place) - mean) * inverse, gradient = load(grad, place);
          const Vec scaled = gradient * PaddedRow::at(scales, place);
          sum += scaled;
          dot += scaled * normal;
          PaddedRow::at(weight_sum, place) += gradient * normal;
          if (bias_sum) PaddedRow::at(bias_sum, place) += gradient;
        });
        const float along_ones = centre ? sum_lanes(sum) / width : 0, along_normal = sum_lanes(dot) / width;
        for_vectors(0, width, [=](auto place) {
          prefetch(in, place.at + width);
          prefetch(grad, place.at + width);
          const Vec normal = (load(in, place) - mean) * inverse;
          const Vec scaled = load(grad, place) * PaddedRow::at(scales, place);
          const Vec result = (scaled - along_ones - normal * along_normal) * inverse;
          store(out, place, extra ? result + load(extra, place) : result);
        });
        weight_sums.finish_row(part, row);
        bias_sums.finish_row(part, row);
      }
    });
  });
  weight_sums.write(grad_weight);
  bias_sums.write(grad_bias);
}
