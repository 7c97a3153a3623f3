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

// Without their signs, floats are in the order of their bits, and a NaN is above infinity. So an integer maximum keeps it.
INLINE Ints larger_magnitude(Ints largest, Vec x) {
  const Ints magnitude = (Ints)x & 0x7FFFFFFF;
  return magnitude > largest ? magnitude : largest;
}

struct Norms {
  double squares = 0;
  int32_t largest = 0;  // The bits of a float.
};

template <class T>
INLINE Norms chunk_norms(const T* data, int64_t size) {
  Norms norms;
  Ints largest{};
  for (int64_t block = 0; block < size; block += kSumBlock) {
    const int64_t end = std::min(block + kSumBlock, size);
    int64_t at = block;
    Vec sums[4] = {};
    for (; at + 4 * kLanes <= end; at += 4 * kLanes) {
#pragma GCC unroll 4
      for (int chain = 0; chain < 4; ++chain) {
        const Vec x = stream(data, Whole{at + chain * kLanes});
        sums[chain] += x * x;
        largest = larger_magnitude(largest, x);
      }
    }
    for_vectors(at, end, [&](auto place) {
      const Vec x = load(data, place);
      sums[0] += x * x;
      largest = larger_magnitude(largest, x);
    });
    norms.squares += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  norms.largest = largest_lane(largest);
  return norms;
}

inline void segment_norms(std::vector<Array> arrays, Array chunk_table, Array first_chunks, bool, Array out) {
  struct Chunk { int64_t array, start, size; };
  const Chunk* chunks = chunk_table.as<Chunk>();
  std::vector<Norms> partial(chunk_table.size / 3);
  int64_t elements = 0;
  for (size_t index = 0; index < partial.size(); ++index) elements += chunks[index].size;
  Split(partial.size(), elements / std::max<int64_t>(partial.size(), 1)).run([&](int64_t begin, int64_t end, int) {
    for (int64_t index = begin; index < end; ++index) {
      const Chunk chunk = chunks[index];
      const Array array = arrays[chunk.array];
      with_dtype(array, [&](auto element) {
        partial[index] = chunk_norms(array.as<decltype(element)>() + chunk.start, chunk.size);
      });
    }
  });

  const int64_t* first = first_chunks.as<int64_t>();
  for (int64_t segment = 0; segment < out.size / 2; ++segment) {
    Norms norms;
    for (int64_t index = first[segment]; index < first[segment + 1]; ++index) {
      norms.squares += partial[index].squares;
      norms.largest = std::max(norms.largest, partial[index].largest);
    }
    float* row = out.as<float>() + 2 * segment;
    row[0] = float(norms.squares);
    std::memcpy(row + 1, &norms.largest, sizeof(float));
  }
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
