// cross_entropy. rows.py says what the two kernels exchange.
#pragma once

#include <cmath>
#include <stdexcept>
#include <string>

#include "native/math.h"
#include "native/rows.h"

// A logit after the soft cap, if there is one.
INLINE Curve capped(Vec logit, float softcap) {
  if (softcap == 0) return {logit, splat(1)};
  const Curve curve = hyperbolic_tangent(logit * (1 / softcap));
  return {curve.value * softcap, curve.slope};
}

inline void check_labels(const Array& labels, int64_t classes, int64_t ignore_index) {
  for (int64_t row = 0; row < labels.size; ++row) {
    const int64_t label = labels.as<int64_t>()[row];
    if (label != ignore_index && (label < 0 || label >= classes)) {
      throw std::out_of_range("The label " + std::to_string(label) + " is out of bounds: there are " +
                              std::to_string(classes) + " classes, and ignore_index is " +
                              std::to_string(ignore_index) + ".");
    }
  }
}

// NaN is passed over here. It shows in the sum that follows.
template <class T>
INLINE float largest_of(const T* data, int64_t size) {
  const auto larger = [](Vec a, Vec b) { return b > a ? b : a; };
  Vec even = splat(-INFINITY), odd = even;
  int64_t at = 0;
  for (; at + 2 * kLanes <= size; at += 2 * kLanes) {
    even = larger(even, stream(data, Whole{at}));
    odd = larger(odd, stream(data, Whole{at + kLanes}));
  }
  for_vectors(at, size, [&](auto place) { even = larger(even, fill_missing(load(data, place), place, -INFINITY)); });
  float largest = -INFINITY;
  for (int lane = 0; lane < kLanes; ++lane) largest = std::max(largest, larger(even, odd)[lane]);
  return largest;
}

inline void cross_entropy_forward(Array logits, Array labels, int64_t classes, int64_t ignore_index, float smoothing,
                                  float softcap, Array losses, Array stats) {
  check_labels(labels, classes, ignore_index);
  with_dtype(logits, [&](auto element) {
    using T = decltype(element);
    Split(labels.size, classes).run([=](int64_t begin, int64_t end, int) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t label = labels.as<int64_t>()[row];
        losses.as<float>()[row] = 0;
        if (label == ignore_index) continue;
        const T* in = row_of<T>(logits, row, classes);
        const float top = capped(splat(largest_of(in, classes)), softcap).value[0];

        double exp_sum = 0, shifted_sum = 0;
        for (int64_t start = 0; start < classes; start += kSumBlock) {
          Vec exps{}, shifteds{};
          for_vectors(start, std::min(start + kSumBlock, classes), [=, &exps, &shifteds](auto place) {
            prefetch(in, place.at + classes);  // The next row arrives while this pass is busy with arithmetic.
            const Vec shifted = capped(load(in, place), softcap).value - top;
            exps += fill_missing(exponential(shifted), place, 0);
            shifteds += fill_missing(shifted, place, 0);
          });
          exp_sum += sum_lanes(exps);
          shifted_sum += sum_lanes(shifteds);
        }
        double expected = capped(load(in, Tail{label, 1}), softcap).value[0] - top;
        if (smoothing > 0) expected = (1 - smoothing) * expected + smoothing * shifted_sum / classes;
        losses.as<float>()[row] = float(std::log(exp_sum) - expected);
        stats.as<float>()[2 * row] = top;
        stats.as<float>()[2 * row + 1] = float(exp_sum);
      }
    });
  });
}

inline void cross_entropy_backward(Array logits, Array labels, int64_t classes, int64_t ignore_index, float smoothing,
                                   float softcap, Array stats, Array weights, Array grad) {
  check_labels(labels, classes, ignore_index);
  with_dtype(logits, [&](auto element) {
    using T = decltype(element);
    Split(labels.size, classes).run([=](int64_t begin, int64_t end, int) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t label = labels.as<int64_t>()[row];
        const T* in = row_of<T>(logits, row, classes);
        T* out = row_of<T>(grad, row, classes);
        if (label == ignore_index) {
          std::fill_n(out, classes, T{});
          continue;
        }
        const float top = stats.as<float>()[2 * row], inverse = 1 / stats.as<float>()[2 * row + 1];
        const float weight = weights.as<float>()[row], spread = smoothing / classes;
        const auto gradient = [=](Vec logit, float target) {
          const Curve score = capped(logit, softcap);
          return (exponential(score.value - top) * inverse - target) * score.slope * weight;
        };
        const Vec at_label = gradient(load(in, Tail{label, 1}), 1 - smoothing + spread);  // Before `out` overwrites it.
        for_vectors(0, classes, [=](auto place) { store(out, place, gradient(stream(in, place), spread)); });
        store(out, Tail{label, 1}, at_label);
      }
    });
  });
}
