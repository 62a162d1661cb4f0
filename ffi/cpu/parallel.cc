#include "ffi/cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <new>

namespace embag {
namespace {

constexpr int64_t kBytesPerThread = 1 << 20;
constexpr int64_t kBytesPerTask = 1 << 18;
constexpr int64_t kTasksPerThread = 32;
// The caller spins this long before it sleeps. Waking takes tens of microseconds, and the last
// task has usually ended by then.
constexpr std::chrono::microseconds kSpin{100};

int64_t Workers(const Threads& threads, int64_t bytes) {
  if (bytes < 2 * kBytesPerThread) return 1;
  return std::clamp<int64_t>(threads.Count(), 1, bytes / kBytesPerThread);
}

// The state of one ParallelFor. It outlives the call, since a helper may start after the last task.
class Batch {
 public:
  Batch(int64_t count, const std::function<void(int64_t)>& task)
      : task_(task), count_(count), unfinished_(count) {
    std::fegetenv(&environment_);
  }

  void Work() {
    for (int64_t i = next_++; i < count_; i = next_++) {
      try {
        task_(i);
      } catch (...) {
        const std::lock_guard<std::mutex> lock(mutex_);
        error_ = std::current_exception();
      }
      if (--unfinished_ == 0) {
        const std::lock_guard<std::mutex> lock(mutex_);
        finished_.notify_one();
      }
    }
  }

  // A pool thread's entry point. It takes on the caller's floating-point environment, because each
  // thread has its own setting for flushing subnormals, and results must not depend on the thread.
  void Help() {
    if (next_ >= count_) return;
    std::fenv_t saved;
    std::fegetenv(&saved);
    std::fesetenv(&environment_);
    Work();
    std::fesetenv(&saved);
  }

  void Wait() {
    const auto deadline = std::chrono::steady_clock::now() + kSpin;
    while (unfinished_ > 0 && std::chrono::steady_clock::now() < deadline) continue;
    std::unique_lock<std::mutex> lock(mutex_);
    finished_.wait(lock, [this] { return unfinished_ == 0; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  const std::function<void(int64_t)>& task_;
  const int64_t count_;
  std::atomic<int64_t> next_{0};
  std::atomic<int64_t> unfinished_;
  std::fenv_t environment_;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable finished_;
};

}  // namespace

int64_t TaskCount(const Threads& threads, int64_t bytes) {
  const int64_t workers = Workers(threads, bytes);
  return workers == 1 ? 1 : std::min(bytes / kBytesPerTask, workers * kTasksPerThread);
}

void ParallelFor(Threads& threads, int64_t bytes, int64_t count,
                 const std::function<void(int64_t)>& task) {
  const int64_t helpers = std::min(Workers(threads, bytes), count) - 1;
  if (helpers <= 0) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  const auto batch = std::make_shared<Batch>(count, task);
  try {
    for (int64_t i = 0; i < helpers; ++i) threads.Schedule([batch] { batch->Help(); });
  } catch (const std::bad_alloc&) {
    // Helpers already scheduled are using `task`, so carry on with fewer rather than unwind.
  }
  batch->Work();
  batch->Wait();
}

}  // namespace embag
