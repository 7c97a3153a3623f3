// The optimizer updates. reference.py defines them, and noise.py the stochastic rounding.
#pragma once

#include <cmath>
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "native/array.h"
#include "native/threads.h"

// The moments of a weight whose gradient stays tiny decay into denormals, which cost some CPUs 100 cycles each.
class FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved_ = _mm_getcsr();

 public:
  explicit FlushDenormals(bool on) { _mm_setcsr(on ? saved_ | 0x8040 : saved_); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
#else
 public:
  explicit FlushDenormals(bool) {}
#endif
};

// A second moment may be flushed only if its root, at most 1e-19, vanishes beside eps.
inline bool hides_denormals(float eps) { return eps >= 1e-11f; }

INLINE Bits noise_bits(uint32_t key, int64_t at) {
  Bits bits = (Bits)lane_numbers() + (uint32_t(at) + key);
  bits = (bits ^ bits >> 16) * 0x21F0AAAD;
  bits = (bits ^ bits >> 15) * 0x735A2D97;
  return bits ^ bits >> 15;
}

INLINE Vec round_stochastically(Vec x, DType dtype, Bits noise) {
  if (dtype == DType::kBFloat16) return x == x ? as_floats((as_bits(x) + (noise & 0xFFFF)) & ~0xFFFFu) : x;
  const Bits sign = as_bits(x) & 0x80000000;
  const Vec lift = as_floats(as_bits(x) ^ sign) < 0x1p-14f ? as_floats(as_bits(splat(0x1p-14f)) | sign) : Vec{};
  return x == x ? as_floats((as_bits(x + lift) + (noise & 0x1FFF)) & ~0x1FFFu) - lift : x;
}

// What every optimizer shares: the weights, the scaled gradient, and how results are written.
struct Step {
  Array param, grad, out;
  float scale;
  uint32_t key;
  bool keep_edits;

  Step(Array param, Array grad, Array out, Array grad_scale, int64_t key, bool keep_edits = false)
      : param(param),
        grad(grad),
        out(out),
        scale(grad_scale ? *grad_scale.as<float>() : 1),
        key(uint32_t(key)),
        keep_edits(keep_edits && out) {}

  bool skipped() const { return !std::isfinite(scale); }

  template <class Place>
  static INLINE Vec read(const Array& array, Place place) {
    array.prefetch(place);
    return array.load(place);
  }

  template <class Place>
  INLINE Vec read_param(Place place) const {
    const Vec x = read(param, place);
    if (!keep_edits) return x;
    const Vec current = out.load(place);
    return out.rounded(x) == current ? x : current;
  }

  template <class Place>
  INLINE Vec read_grad(Place place) const { return read(grad, place) * scale; }

  // Returns the values as stored. `slot` (0 to 2) picks which of the random bits round them.
  template <class Place>
  INLINE Vec write_state(const Array& array, Place place, Vec x, int slot) const {
    if (array.dtype != DType::kFloat) x = round_stochastically(x, array.dtype, noise_bits(key, place.at) >> 8 * slot);
    array.store(place, x);
    return x;
  }

  template <class Place>
  INLINE void write_param(Place place, Vec x) const {
    x = write_state(param, place, x, 0);
    if (!out) return;
    out.prefetch(place);
    out.store(place, x);
  }

  // Calls update(begin, end) on each thread's range, unless the step is skipped.
  template <class Update>
  void run_on_ranges(bool flush_denormals, Update update) const {
    if (skipped()) return;
    parallel_elements(param.size, [&](int64_t begin, int64_t end) {
      const FlushDenormals guard(flush_denormals);
      update(begin, end);
    });
  }

  // Calls update(place) on every vector.
  template <class Update>
  void run(bool flush_denormals, Update update) const {
    run_on_ranges(flush_denormals, [&](int64_t begin, int64_t end) { for_vectors(begin, end, update); });
  }
};

// Like torch's lerp, this is exact at both ends: beta = 0 gives the gradient itself.
INLINE Vec blend(Vec from, Vec to, float weight) {
  return weight < 0.5f ? from + (to - from) * weight : to - (to - from) * (1 - weight);
}

// A factor of zero adds nothing, even of an infinite value. A learned mask may hold -inf, and 0 * inf is NaN.
INLINE Vec add_scaled(Vec base, Vec values, float factor) { return factor == 0 ? base : base + values * factor; }

// One of Adam's moments in 8 bits. moments.py defines the codes. A signed one has 128 for each sign, and the other 256.
template <int kNumCodes>
struct QuantizedMoment {
  static constexpr int kBlock = 16, kVectors = kBlock / kLanes;
  uint8_t *codes, *exponents;

  static INLINE int base_of(int exponent) { return (exponent + 1) * 8 - kNumCodes; }

  INLINE Vec read(int64_t at) const {
    const Ints code = (Ints)load_bytes(codes + at), magnitude = code & (kNumCodes - 1);
    const Bits bits = (Bits)(magnitude + base_of(exponents[at / kBlock])) << 20;
    return as_floats((magnitude == 0 ? Bits{} : bits) | (Bits)(code - magnitude) << 24);
  }

  INLINE void write_block(int64_t at, const Vec* values, const Bits* noise, int slot) const {
    Ints rounded[kVectors], largest{};
    for (int part = 0; part < kVectors; ++part) {
      const Bits lifted = (as_bits(values[part]) & 0x7FFFFFFF) + ((noise[part] >> 8 * slot & 0xFFFF) << 4);
      rounded[part] = (Ints)(lifted >> 20) > 0x7FF ? Ints{} + 0x7FF : (Ints)(lifted >> 20);
      largest = rounded[part] > largest ? rounded[part] : largest;
    }
    const int exponent = largest_lane(largest) >> 3;
    exponents[at / kBlock] = uint8_t(exponent);
    const Ints lowest = Ints{} + kNumCodes / 256;
    for (int part = 0; part < kVectors; ++part) {
      Ints code = rounded[part] - base_of(exponent);
      code = rounded[part] == 0 ? Ints{} : (code < lowest ? lowest : code);
      if (kNumCodes == 128) code |= (Ints)(as_bits(values[part]) >> 24 & 0x80);
      store_low_bytes(codes + at + part * kLanes, (Bits)code);
    }
  }
};

inline void adam_step(Array param, Array grad, Array out, Array grad_scale, int64_t key, bool keep_edits, Array exp_avg,
                      Array exp_avg_exponents, Array exp_avg_sq, Array exp_avg_sq_exponents, float step_size,
                      double beta1, double beta2, float eps, float root_scale, float shrink, float l2) {
  const Step step(param, grad, out, grad_scale, key, keep_edits);
  const float new1 = float(1 - beta1), old2 = float(beta2), new2 = float(1 - beta2);
  // Writes the new weights, and turns `mean` and `square` into the new moments.
  const auto update = [=](auto place, Vec& mean, Vec& square) __attribute__((always_inline)) {
    const Vec weights = step.read_param(place);
    const Vec gradient = add_scaled(step.read_grad(place), weights, l2);
    mean = blend(mean, gradient, new1);
    square = square * old2 + gradient * new2 * gradient;
    step.write_param(place, weights * shrink - mean * step_size / (square_root(square) * root_scale + eps));
  };
  if (!exp_avg_exponents) {
    return step.run(hides_denormals(eps), [=](auto place) {
      Vec mean = step.read(exp_avg, place), square = step.read(exp_avg_sq, place);
      update(place, mean, square);
      step.write_state(exp_avg, place, mean, 1);
      step.write_state(exp_avg_sq, place, square, 2);
    });
  }
  const QuantizedMoment<128> first{exp_avg.as<uint8_t>(), exp_avg_exponents.as<uint8_t>()};
  const QuantizedMoment<256> second{exp_avg_sq.as<uint8_t>(), exp_avg_sq_exponents.as<uint8_t>()};
  step.run_on_ranges(hides_denormals(eps), [=](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; block += first.kBlock) {
      Vec means[first.kVectors], squares[first.kVectors];
      Bits noise[first.kVectors];
      for (int part = 0; part < first.kVectors; ++part) {
        const int64_t at = block + part * kLanes;
        means[part] = first.read(at);
        squares[part] = second.read(at);
        noise[part] = noise_bits(step.key, at);
        update(Whole{at}, means[part], squares[part]);
      }
      first.write_block(block, means, noise, 1);
      second.write_block(block, squares, noise, 2);
    }
  });
}

inline void lion_step(Array param, Array grad, Array out, Array grad_scale, int64_t key, bool keep_edits, Array exp_avg,
                      float lr, double beta1, double beta2, float shrink) {
  const Step step(param, grad, out, grad_scale, key, keep_edits);
  const float new1 = float(1 - beta1), new2 = float(1 - beta2);
  step.run(true, [=](auto place) {
    const Vec gradient = step.read_grad(place), mean = step.read(exp_avg, place);
    const Vec direction = blend(mean, gradient, new1);
    const Vec change = direction > 0 ? splat(lr) : (direction < 0 ? splat(-lr) : Vec{});
    step.write_state(exp_avg, place, blend(mean, gradient, new2), 1);
    step.write_param(place, step.read_param(place) * shrink - change);
  });
}

inline void adagrad_step(Array param, Array grad, Array out, Array grad_scale, int64_t key, bool keep_edits,
                         Array square_sum, float lr, float eps, float l2) {
  const Step step(param, grad, out, grad_scale, key, keep_edits);
  step.run(hides_denormals(eps), [=](auto place) {
    const Vec weights = step.read_param(place);
    const Vec gradient = add_scaled(step.read_grad(place), weights, l2);
    const Vec total = step.read(square_sum, place) + gradient * gradient;
    step.write_state(square_sum, place, total, 1);
    step.write_param(place, weights - gradient * lr / (square_root(total) + eps));
  });
}

inline void sgd_step(Array param, Array grad, Array out, Array grad_scale, int64_t key, bool keep_edits, Array buffer,
                     float lr, float momentum, double dampening, float l2, bool nesterov, bool first) {
  const Step step(param, grad, out, grad_scale, key, keep_edits);
  const float undamped = float(1 - dampening);
  step.run(true, [=](auto place) {
    const Vec weights = step.read_param(place);
    Vec direction = add_scaled(step.read_grad(place), weights, l2);
    if (buffer) {
      const Vec velocity = first ? direction : step.read(buffer, place) * momentum + direction * undamped;
      step.write_state(buffer, place, velocity, 1);
      direction = nesterov ? direction + velocity * momentum : velocity;
    }
    step.write_param(place, add_scaled(weights, direction, -lr));
  });
}

inline void lamb_step(Array param, Array grad, Array out, Array grad_scale, int64_t key, Array exp_avg,
                      Array exp_avg_sq, Array ratio, float step_size, double beta1, double beta2, float inner_eps,
                      float outer_eps, float weight_decay, double min_ratio, double max_ratio) {
  const Step step(param, grad, out, grad_scale, key);
  if (step.skipped()) return;
  const float new1 = float(1 - beta1), old2 = float(beta2), new2 = float(1 - beta2);
  const bool flush = hides_denormals(inner_eps + outer_eps);
  const auto direction = [=](Vec weights, Vec mean, Vec square) {
    return mean / (square_root(square + inner_eps) + outer_eps) + weights * weight_decay;
  };

  const Split split((param.size + kSumBlock - 1) / kSumBlock, kSumBlock);
  std::vector<double> weight_squares(split.parts), direction_squares(split.parts);
  split.run([&](int64_t begin, int64_t end, int part) {
    const FlushDenormals guard(flush);
    for (int64_t block = begin; block < end; ++block) {
      Vec weight_sum{}, direction_sum{};
      const int64_t start = block * kSumBlock;
      for_vectors(start, std::min(start + kSumBlock, param.size), [=, &weight_sum, &direction_sum](auto place) {
        const Vec weights = step.read(step.param, place), gradient = step.read_grad(place);
        Vec mean = blend(step.read(exp_avg, place), gradient, new1);
        Vec square = step.read(exp_avg_sq, place) * old2 + gradient * new2 * gradient;
        mean = step.write_state(exp_avg, place, mean, 1);
        square = step.write_state(exp_avg_sq, place, square, 2);
        const Vec change = fill_missing(direction(weights, mean, square), place, 0);
        weight_sum += weights * weights;
        direction_sum += change * change;
      });
      weight_squares[part] += sum_lanes(weight_sum);
      direction_squares[part] += sum_lanes(direction_sum);
    }
  });

  const double weight_total = total_of(weight_squares), direction_total = total_of(direction_squares);
  if (weight_total != 0 && direction_total != 0) {
    *ratio.as<float>() = float(std::min(std::max(std::sqrt(weight_total / direction_total), min_ratio), max_ratio));
  }
  const float distance = step_size * *ratio.as<float>();
  step.run(flush, [=](auto place) {
    const Vec weights = step.read(step.param, place);
    const Vec change = direction(weights, step.read(exp_avg, place), step.read(exp_avg_sq, place));
    step.write_param(place, weights - change * distance);
  });
}
