// Addresses the features' rows inside a matrix that has them side by side.
#pragma once

#include <memory>
#include <numeric>
#include <vector>

#include "ffi/common/jobs.h"

namespace embag {

// The kernels address a row as its number times a stride. So this views the matrix as rows that
// overlap, one at each multiple of a stride that divides every feature's start. Features of width 8
// at the columns 0 and 12 of 20 give a stride of 4, and their bags the rows 0, 3, 5, 8, 10, 13, ...
struct FeatureRows {
  FeatureRows(const DenseView& matrix, const Columns& columns)
      : view(matrix.Block(0, columns.starts[0], matrix.rows, columns.width)),
        num_bags(matrix.rows * columns.count) {
    if (columns.count == 1 || matrix.rows == 0) return;
    const int64_t* starts = columns.starts;
    const int64_t stride =
        std::accumulate(starts, starts + columns.count, matrix.width, std::gcd<int64_t, int64_t>);
    const int64_t rows = (matrix.rows * matrix.width - columns.width) / stride + 1;
    view = {matrix.data, matrix.type, rows, columns.width, stride};
    of_bag.reset(new uint32_t[num_bags]);
    for (int64_t f = 0; f < columns.count; ++f) of_bag[f] = starts[f] / stride;
    const uint32_t per_sample = matrix.width / stride;
    for (int64_t bag = columns.count; bag < num_bags; ++bag) {
      of_bag[bag] = of_bag[bag - columns.count] + per_sample;
    }
  }

  DenseView view;
  int64_t num_bags;
  std::unique_ptr<uint32_t[]> of_bag;  // each bag's row in the view, or null if that is its number
};

}  // namespace embag
