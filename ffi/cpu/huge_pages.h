// Advice to the operating system about large arrays. Off Linux, or where it is refused, only
// speed is lost.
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

// The huge pages that a fresh result lies in, which this asks for. Make each of them one task, so
// that no two threads wait on the same fault.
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
  int64_t lead_;
};

// Clears the unused rows of a result, and writes only where they are not zero already. Fresh memory
// then stays on the system's shared page of zeros, which saves a page of real memory and its fault.
void ClearUnused(void* data, int64_t bytes);

// Lives while scattered rows of a table are read or written. On small pages each such row costs a
// walk of the page tables, which can take as long as the row itself. A table that keeps being
// visited is therefore moved to huge pages, a few at the end of each visit. The moves never take
// more time than the table's visits have, but for one page. Only memory that is resident, private
// and anonymous is moved.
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
