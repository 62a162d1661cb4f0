// Asks Linux to put large arrays on huge pages. On other systems, or if Linux refuses, the kernels
// are only slower.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "ffi/common/types.h"

namespace embag {

inline constexpr int64_t kHugePageBytes = 2 << 20;

// Call before the first write to a fresh result. Page faults are most of what a dense gradient
// costs, and a huge page takes one where small pages take 512.
void AdviseHugePages(void* data, int64_t bytes);

// Asks for huge pages for a fresh result, and divides the result at their borders. Make each page
// one task, so that no two threads wait on the same page fault.
class HugePages {
 public:
  HugePages(void* data, int64_t bytes)
      : data_(static_cast<char*>(data)),
        bytes_(bytes),
        lead_(reinterpret_cast<uintptr_t>(data) % kHugePageBytes) {
    AdviseHugePages(data, bytes);
  }
  int64_t Count() const { return (lead_ + bytes_ + kHugePageBytes - 1) / kHugePageBytes; }
  int64_t FirstByte(int64_t page) const {
    return std::clamp<int64_t>(page * kHugePageBytes - lead_, 0, bytes_);
  }
  void Clear(int64_t page) const {
    std::fill(data_ + FirstByte(page), data_ + FirstByte(page + 1), 0);
  }

 private:
  char* data_;
  int64_t bytes_;
  int64_t lead_;  // the bytes between the start of the first page and the data
};

// Create one for as long as scattered rows of a table are read or written. On small pages each such
// row costs a walk of the page tables, which can take as long as reading the row. So a table that
// keeps being visited is moved to huge pages, a few pages in each destructor. The moves never take
// more time than the visits have taken, give or take one page. Only memory that is resident,
// private and anonymous is moved.
class TableVisit {
 public:
  explicit TableVisit(const DenseView& table);
  TableVisit(const TableVisit&) = delete;
  ~TableVisit();

 private:
  DenseView table_;
  std::chrono::steady_clock::time_point start_;
};

void EnableHugePages(bool enabled);

}  // namespace embag
