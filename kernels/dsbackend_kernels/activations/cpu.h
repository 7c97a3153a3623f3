// swiglu, geglu and bias_gelu: activation(x + bias) * up.
#pragma once

#include "native/math.h"
#include "native/rows.h"

// Each activation is x * gate(x).
INLINE Curve times_x(Vec x, Curve gate) { return {x * gate.value, gate.value + x * gate.slope}; }

struct Silu {
  INLINE Curve operator()(Vec x) const { return times_x(x, sigmoid(x)); }
};

struct GeluErf {
  INLINE Curve operator()(Vec x) const { return times_x(x, normal_cdf(x)); }
};

struct GeluTanh {
  INLINE Curve operator()(Vec x) const {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kLinear = 2 * 0.79788456f, kCubic = kLinear * 0.044715f;
    const Curve gate = sigmoid(x * (kLinear + kCubic * x * x));
    return times_x(x, {gate.value, gate.slope * (kLinear + 3 * kCubic * x * x)});
  }
};

// Builds body(element, activation) for every dtype and activation.
template <class Body>
INLINE void with_activation(const Array& x, int64_t kind, Body body) {
  with_dtype(x, [&](auto element) {
    if (kind == 0) return body(element, Silu{});
    return kind == 1 ? body(element, GeluTanh{}) : body(element, GeluErf{});
  });
}

inline void activation_forward(Array x, Array bias, Array up, int64_t width, int64_t kind, Array y) {
  PaddedRow bias_row(bias, bias ? width : 0, 0);
  with_activation(x, kind, [&](auto element, auto activation) {
    using T = decltype(element);
    Split(x.size / width, width).run([&](int64_t begin, int64_t end, int) {
      const Vec* biases = bias ? bias_row.data() : nullptr;
      for (int64_t row = begin; row < end; ++row) {
        const T *in = row_of<T>(x, row, width), *factor = row_of<T>(up, row, width);
        T* out = row_of<T>(y, row, width);
        for_vectors(0, width, [=](auto place) {
          const Vec input = stream(in, place);
          const Vec value = activation(biases ? input + PaddedRow::at(biases, place) : input).value;
          store(out, place, factor ? value * stream(factor, place) : value);
        });
      }
    });
  });
}

inline void activation_backward(Array grad_y, Array x, Array bias, Array up, int64_t width, int64_t kind, Array grad_x,
                                Array grad_bias, Array grad_up) {
  PaddedRow bias_row(bias, bias ? width : 0, 0);
  const Split split(x.size / width, width);
  ColumnSums bias_sums(split, bias ? width : 0);
  with_activation(x, kind, [&](auto element, auto activation) {
    using T = decltype(element);
    split.run([&](int64_t begin, int64_t end, int part) {
      const Vec* biases = bias ? bias_row.data() : nullptr;
      Vec* bias_sum = bias_sums.recent(part);
      for (int64_t row = begin; row < end; ++row) {
        const T *grad = row_of<T>(grad_y, row, width), *in = row_of<T>(x, row, width);
        const T* factor = row_of<T>(up, row, width);
        T *out = row_of<T>(grad_x, row, width), *factor_out = row_of<T>(grad_up, row, width);
        for_vectors(0, width, [=](auto place) {
          const Vec gradient = stream(grad, place), input = stream(in, place);
          const Curve curve = activation(biases ? input + PaddedRow::at(biases, place) : input);
          Vec result = gradient * curve.slope;
          if (factor) {
            result *= stream(factor, place);
            store(factor_out, place, gradient * curve.value);
          }
          store(out, place, result);
          if (biases) PaddedRow::at(bias_sum, place) += result;
        });
        bias_sums.finish_row(part, row);
      }
    });
  });
  bias_sums.write(grad_bias);
}
