// Runs a kernel's threads on the host, one at a time. A thread runs until it must wait for others,
// so a missing barrier shows as a wrong result. What CUDA leaves undefined ends the process.
#pragma once

#include <cstdint>
#include <functional>

namespace emulation {

// Large and finite as any float, and far out of bounds as an index.
inline constexpr int kGarbage = 0x7b;

struct dim3 {
  unsigned x, y;
  dim3(unsigned columns = 1, unsigned rows = 1) : x(columns), y(rows) {}
};

inline dim3 threadIdx, blockIdx, blockDim;

// The order in which blocks run, and in which the threads that are ready run.
enum class Order { kAscending, kDescending, kShuffled };
inline Order order = Order::kAscending;

void RunGrid(unsigned blocks, dim3 block, const std::function<void()>& body);
void Barrier();
uint64_t ShuffleXor(unsigned mask, uint64_t value, int distance);

[[noreturn]] void Fail(const char* reason);

}  // namespace emulation
