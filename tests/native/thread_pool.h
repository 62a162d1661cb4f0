// Stands in for XLA's threads.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "ffi/cpu/parallel.h"

namespace embag::check {

class ThreadPool final : public Threads {
 public:
  // With fewer running threads than it claims, it is a pool that is busy with other work.
  ThreadPool(int claimed, int running);
  ~ThreadPool();

  int64_t Count() const override { return claimed_; }
  void Schedule(std::function<void()> work) override;

 private:
  void Serve();

  const int claimed_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace embag::check
