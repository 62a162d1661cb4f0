#include "tests/native/thread_pool.h"

#include <utility>

namespace embag::check {

ThreadPool::ThreadPool(int claimed, int running) : claimed_(claimed) {
  for (int i = 0; i < running; ++i) threads_.emplace_back([this] { Serve(); });
}

// Work that no thread took runs here, long after the call that scheduled it has returned.
ThreadPool::~ThreadPool() {
  {
    const std::lock_guard<std::mutex> lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  Serve();
}

void ThreadPool::Schedule(std::function<void()> work) {
  const std::lock_guard<std::mutex> lock(mutex_);
  queue_.push_back(std::move(work));
  changed_.notify_one();
}

void ThreadPool::Serve() {
  for (;;) {
    std::unique_lock<std::mutex> lock(mutex_);
    changed_.wait(lock, [this] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const auto work = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    work();
  }
}

}  // namespace embag::check
