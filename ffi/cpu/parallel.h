// Runs numbered tasks on a borrowed thread pool.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "ffi/common/types.h"

namespace embag {

class Threads {
 public:
  virtual int64_t Count() const = 0;
  virtual void Schedule(std::function<void()> work) = 0;

 protected:
  ~Threads() = default;
};

// Work is estimated in bytes read or written. Handling an id or a bag counts as this many more.
inline constexpr int64_t kOverheadBytes = 64;

// The work of reading one id's row. In a table too large for the caches, waiting for a row takes as
// long as streaming several hundred bytes. In a quantized row, a code counts as a 16-bit float, and
// the scale as another id.
inline int64_t BytesPerRead(const DenseView& table) {
  const int64_t bytes = CodeBits(table.type) ? 2 * table.width + kOverheadBytes : table.RowBytes();
  return bytes + (table.Bytes() > 16 << 20 ? 8 : 1) * kOverheadBytes;
}

// How many tasks to split `bytes` of work into, so that threads that start late still balance.
int64_t TaskCount(const Threads& threads, int64_t bytes);

// Calls task(0) to task(count - 1) and returns when all are done, or rethrows a task's exception.
// It wakes only as many threads as `bytes` of work is worth. The calling thread takes tasks too,
// and never waits for a task that has not started, so nested calls cannot deadlock.
void ParallelFor(Threads& threads, int64_t bytes, int64_t count,
                 const std::function<void(int64_t)>& task);

// Cuts [0, size) into equal ranges, and calls work(begin, end) for each through ParallelFor.
template <typename Work>
void ParallelRanges(Threads& threads, int64_t bytes, int64_t size, Work work) {
  const int64_t tasks = std::min(TaskCount(threads, bytes), size);
  ParallelFor(threads, bytes, tasks,
              [&](int64_t task) { work(size * task / tasks, size * (task + 1) / tasks); });
}

}  // namespace embag
