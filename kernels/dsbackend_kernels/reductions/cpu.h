// The reductions. reference.py defines them.
#pragma once

#include "native/array.h"
#include "native/threads.h"

INLINE float block_sum_of_squares(const Array array, int64_t at, int64_t end) {
  Vec sums[4] = {};  // Four chains hide the latency of the additions.
  for (; at + 4 * kLanes <= end; at += 4 * kLanes) {
#pragma GCC unroll 4
    for (int chain = 0; chain < 4; ++chain) {
      const Whole place{at + chain * kLanes};
      array.prefetch(place);
      const Vec x = array.load(place);
      sums[chain] += x * x;
    }
  }
  for_vectors(at, end, [&](auto place) {
    const Vec x = array.load(place);
    sums[0] += x * x;
  });
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline void sum_of_squares(std::vector<Array> arrays, Array total) {
  // The blocks of all arrays are numbered in one sequence, so threads share the work evenly whatever the sizes.
  std::vector<int64_t> first_block{0};
  for (const Array& array : arrays) {
    first_block.push_back(first_block.back() + (array.size + kSumBlock - 1) / kSumBlock);
  }

  const Split split(first_block.back(), kSumBlock);
  std::vector<double> sums(split.parts);
  split.run([&](int64_t begin, int64_t end, int part) {
    double sum = 0;
    size_t index = 0;
    for (int64_t block = begin; block < end; ++block) {
      while (block >= first_block[index + 1]) ++index;
      const int64_t start = (block - first_block[index]) * kSumBlock;
      sum += block_sum_of_squares(arrays[index], start, std::min(start + kSumBlock, arrays[index].size));
    }
    sums[part] = sum;
  });
  *total.as<float>() = float(total_of(sums));
}

inline void accumulate(Array out, std::vector<Array> arrays, float scale, bool add) {
  const Array* sources = arrays.data();
  const size_t count = arrays.size();
  parallel_elements(out.size, [&](int64_t begin, int64_t end) {
    const Array first = sources[0];
    for_vectors(begin, end, [=](auto place) {
      out.prefetch(place);
      first.prefetch(place);
      Vec total = first.load(place);
      for (size_t index = 1; index < count; ++index) {
        sources[index].prefetch(place);
        total += sources[index].load(place);
      }
      out.store(place, add ? total * scale + out.load(place) : total * scale);
    });
  });
}
