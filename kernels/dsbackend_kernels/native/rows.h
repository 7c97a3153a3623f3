// Helpers for kernels that walk a matrix row by row.
#pragma once

#include <vector>

#include "native/array.h"
#include "native/threads.h"

// A row of fp32 padded to whole vectors, so that it can be read and written at a Tail with no special care.
class PaddedRow {
  std::vector<Vec> vectors_;

 public:
  explicit PaddedRow(int64_t width) : vectors_((width + kLanes - 1) / kLanes) {}

  // `array` + `offset`; just `offset` if there is no array.
  PaddedRow(const Array& array, int64_t width, float offset) : PaddedRow(width) {
    for_vectors(0, width, [&](auto place) { at(data(), place) = array ? array.load(place) + offset : splat(offset); });
  }

  Vec* data() { return vectors_.data(); }

  template <class V, class Place>
  static INLINE V& at(V* data, Place place) { return data[uint64_t(place.at) / kLanes]; }
};

// The sum of all rows, as the gradient of a weight or a bias needs. Each thread adds into `recent` and calls
// `finish_row`, which now and then moves that into a total, so that rounding errors do not build up over many rows.
class ColumnSums {
  static constexpr int64_t kRowsPerFlush = 64;
  int64_t width_;
  std::vector<PaddedRow> recent_, totals_;

 public:
  ColumnSums(const Split& split, int64_t width)
      : width_(width), recent_(split.parts, PaddedRow(width)), totals_(recent_) {}

  Vec* recent(int part) { return recent_[part].data(); }

  void finish_row(int part, int64_t row) {
    if ((row + 1) % kRowsPerFlush != 0) return;
    Vec *from = recent(part), *to = totals_[part].data();
    for (int64_t index = 0; index * kLanes < width_; ++index) {
      to[index] += from[index];
      from[index] = Vec{};
    }
  }

  void write(const Array& out) {
    if (!out) return;
    for_vectors(0, width_, [&](auto place) {
      Vec sum{};
      for (size_t part = 0; part < totals_.size(); ++part) {
        sum += PaddedRow::at(totals_[part].data(), place) + PaddedRow::at(recent_[part].data(), place);
      }
      out.store(place, sum);
    });
  }
};

// Row `row` of an optional matrix.
template <class T>
INLINE T* row_of(const Array& array, int64_t row, int64_t width) {
  return array ? array.as<T>() + row * width : nullptr;
}
