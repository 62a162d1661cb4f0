// Splits multi_take's tables into groups that each fit in one kernel's parameters.
#pragma once

#include <vector>

#include "ffi/common/jobs.h"
#include "ffi/cuda/kernels/dispatch.cuh"
#include "ffi/cuda/kernels/launch.cuh"

namespace embag::cuda {

struct Member {
  DenseView table;
  int64_t first_column;  // among the group's joined columns
  int64_t first_row;     // if the group's tables were laid end to end
};

struct TableGroup {
  static constexpr int kMost = 48;  // A kernel's parameters may take 4 KB.

  Member members[kMost];
  int count = 0;
  int lanes = kLoadBytes / 2;  // CommonLanes of the tables and their joined columns
  int64_t rows = 0;
  int64_t widest = 0;
  DenseView joined;  // the group's columns
  BagCSR ids;        // the ids of all the tables, with one bag for each sample
  int64_t first_table = 0;

  // `columns` is the table's block of the joined matrix.
  void Add(const DenseView& table, const DenseView& columns) {
    members[count++] = {table, joined.width, rows};
    lanes = CommonLanes({table, columns}, lanes);
    rows += table.rows;
    widest = std::max(widest, table.width);
    joined.width += table.width;
  }

  EMBAG_DEVICE int64_t Id(int64_t sample, int64_t member) const {
    return ids.Id(sample * ids.bag_size + first_table + member);
  }
  // Both return the last member that starts at or before that column or row, so never an empty one.
  EMBAG_DEVICE int64_t AtColumn(int64_t column) const {
    return FirstOf(count - 1, [&](int64_t i) { return members[i + 1].first_column > column; });
  }
  EMBAG_DEVICE int64_t AtRow(int64_t row) const {
    return FirstOf(count - 1, [&](int64_t i) { return members[i + 1].first_row > row; });
  }
};

// Each group's rows and ids stay within the limits for one table, so one sort can serve the group.
inline std::vector<TableGroup> GroupTables(const MultiTakeJob& job) {
  const int64_t samples = job.joined.rows, tables = job.tables.size();
  std::vector<TableGroup> groups;
  for (int64_t index = 0, column = 0; index < tables; column += job.tables[index++].width) {
    const DenseView& table = job.tables[index];
    if (groups.empty() || groups.back().count == TableGroup::kMost ||
        groups.back().rows + table.rows > kMaxRows ||
        (groups.back().count + 1) * samples > kMaxIds) {
      TableGroup& group = groups.emplace_back();
      group.joined = job.joined.Block(0, column, samples, 0);
      group.ids.ids = job.ids;
      group.ids.wide_ids = job.wide_ids;
      group.ids.bag_size = tables;
      group.first_table = index;
    }
    groups.back().Add(table, job.joined.Block(0, column, samples, table.width));
  }
  return groups;
}

}  // namespace embag::cuda
