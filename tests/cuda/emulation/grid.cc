#include "tests/cuda/emulation/grid.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

namespace emulation {
namespace {

constexpr unsigned kWarp = 32;

// A stack for a GPU thread. A fiber runs one thread after another, until one of them has to wait.
struct Fiber {
  ucontext_t context{};
  char stack[128 << 10];
};

struct Thread {
  Fiber* fiber = nullptr;
  unsigned mask = 0;  // of the shuffle that it waits in
  int distance = 0;
  uint64_t offered = 0;
  uint64_t received = 0;
};

const std::function<void()>* body;
std::vector<Thread> threads;
std::vector<unsigned> ready;  // the next to run is last
std::vector<unsigned> at_barrier;
size_t unfinished;
std::vector<Fiber*> idle;
Fiber host, *running = &host;

void Arrange(std::vector<unsigned>& numbers) {
  static std::minstd_rand random;
  if (order == Order::kShuffled) return std::shuffle(numbers.begin(), numbers.end(), random);
  if (!std::is_sorted(numbers.begin(), numbers.end())) std::sort(numbers.begin(), numbers.end());
  if (order == Order::kDescending) std::reverse(numbers.begin(), numbers.end());
}

void Release(std::vector<unsigned>& waiting) {
  Arrange(waiting);
  ready.insert(ready.end(), waiting.rbegin(), waiting.rend());
  waiting.clear();
}

unsigned Self() { return threadIdx.y * blockDim.x + threadIdx.x; }

Thread& TakeNext() {
  const unsigned number = ready.back();
  ready.pop_back();
  threadIdx = {number % blockDim.x, number / blockDim.x};
  return threads[number];
}

void Work();

__attribute__((noinline)) void Prepare(Fiber& fiber) {
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = fiber.stack;
  fiber.context.uc_stack.ss_size = sizeof fiber.stack;
  makecontext(&fiber.context, Work, 0);
  // Otherwise AddressSanitizer would forget the bounds of the stack's arrays at every switch.
  fiber.context.uc_stack = {};
}

Fiber* IdleFiber() {
  if (idle.empty()) Prepare(*idle.emplace_back(new Fiber));
  Fiber* fiber = idle.back();
  idle.pop_back();
  return fiber;
}

// Lets the next ready thread run, or else the host.
void Yield() {
  Fiber* self = running;
  running = ready.empty() ? &host : threads[ready.back()].fiber ? TakeNext().fiber : IdleFiber();
  if (running != self) swapcontext(&self->context, &running->context);
}

void Work() {
  for (;;) {
    while (!ready.empty() && !threads[ready.back()].fiber) {
      TakeNext().fiber = running;
      (*body)();
      --unfinished;
    }
    idle.push_back(running);
    Yield();
  }
}

}  // namespace

void RunGrid(unsigned blocks, dim3 block, const std::function<void()>& kernel) {
  body = &kernel;
  blockDim = block;
  std::vector<unsigned> block_numbers(blocks), numbers(block.x * block.y);
  std::iota(block_numbers.begin(), block_numbers.end(), 0);
  std::iota(numbers.begin(), numbers.end(), 0);
  Arrange(block_numbers);
  Arrange(numbers);
  std::reverse(numbers.begin(), numbers.end());
  for (const unsigned number : block_numbers) {
    blockIdx = {number, 0};
    threads.assign(unfinished = numbers.size(), Thread{});
    ready = numbers;
    Yield();
    if (unfinished > 0) Fail("threads wait at a barrier or shuffle that others never reach");
  }
}

void Barrier() {
  at_barrier.push_back(Self());
  if (at_barrier.size() == threads.size()) Release(at_barrier);
  Yield();
}

uint64_t ShuffleXor(unsigned mask, uint64_t value, int distance) {
  const unsigned lane = Self() % kWarp, first = Self() - lane, source = lane ^ distance;
  if (!(mask >> lane & 1) || source >= kWarp || !(mask >> source & 1)) {
    Fail("a shuffle's mask leaves out its caller or its source");
  }
  Thread& self = threads[Self()];
  self = {self.fiber, mask, distance, value};

  static std::vector<unsigned> members;
  members.clear();
  for (unsigned rest = mask; rest != 0; rest &= rest - 1) {
    const unsigned member = first + __builtin_ctz(rest);
    if (member >= threads.size()) Fail("a shuffle's mask names a thread outside the block");
    if (threads[member].mask != mask) {
      Yield();
      return self.received;
    }
    members.push_back(member);
  }
  for (const unsigned member : members) {
    threads[member].received = threads[member ^ threads[member].distance].offered;
    threads[member].mask = 0;
  }
  Release(members);
  Yield();
  return self.received;
}

void Fail(const char* reason) {
  std::fprintf(stderr, "CUDA emulation: %s\n", reason);
  std::abort();
}

}  // namespace emulation
