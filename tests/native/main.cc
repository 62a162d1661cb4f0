// Checks the CPU's operations without Python or XLA, so under a sanitizer or an emulator too.
//
//   check_kernels SMALL_CASES LARGE_CASES CASES_FOR_EACH_WIDTH_AND_TYPE [ISA ...]
//
// If instruction sets are named, exactly those must be found.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <future>
#include <new>
#include <numeric>
#include <stdexcept>

#include "ffi/cpu/isa.h"
#include "tests/native/case.h"
#include "tests/native/thread_pool.h"

namespace embag::check {
namespace {

uint64_t Run(const Check& check, Case& c, const std::string& name) {
  try {
    check.run(c);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(ActiveIsa() + ", " + check.name + ", " + name + ": " + error.what());
  }
  return c.digest();
}

uint64_t RunCase(const Check& check, int seed, bool large, bool exact, Threads& threads) {
  Case c(2 * seed + large, large, exact, threads);
  return Run(check, c, (large ? "large case " : "small case ") + std::to_string(seed));
}

// These widths give each instruction set every count of vectors in a tile, every partial last
// vector, and several tiles. Returns the number of cases.
int SweepWidths(const Check& check, int repeats, Threads& threads) {
  std::vector<int64_t> widths(260);
  std::iota(widths.begin(), widths.end(), 1);
  widths.insert(widths.end(), {383, 515, 2051});
  int seed = 0;
  for (const int64_t width : widths) {
    for (const Float type : kTypes) {
      for (int repeat = 0; repeat < repeats; ++repeat, ++seed) {
        Case c(seed, false, true, threads);
        c.Fix(width, type);
        Run(check, c, "sweep case " + std::to_string(seed));
      }
    }
  }
  return seed;
}

// Three callers share a pool, and two of them occupy all of its threads.
void CompareThreads(const Check& check, int seed) {
  ThreadPool alone(1, 0), shared(7, 2);
  std::vector<std::future<uint64_t>> digests;
  const auto run = [&] { return RunCase(check, seed, true, false, shared); };
  for (int i = 0; i < 2; ++i) {
    const auto task = std::make_shared<std::packaged_task<uint64_t()>>(run);
    digests.push_back(task->get_future());
    shared.Schedule([task] { (*task)(); });
  }
  digests.push_back(std::async(std::launch::async, run));
  const uint64_t want = RunCase(check, seed, true, false, alone);
  for (auto& digest : digests) {
    if (digest.get() == want) continue;
    throw std::runtime_error(std::string(check.name) + " depends on the threads, in case " +
                             std::to_string(seed));
  }
}

void CheckFailingTask() {
  ThreadPool pool(4, 3);
  std::atomic<int> done{0};
  try {
    ParallelFor(pool, 1 << 30, 100, [&](int64_t task) {
      if (task % 10 == 3) throw std::bad_alloc();
      ++done;
    });
  } catch (const std::bad_alloc&) {
    if (done == 90) return;
  }
  throw std::runtime_error("a task's exception must reach the caller, once the others are done");
}

void CheckAll(int small_cases, int large_cases, int width_cases) {
  std::vector<Check> checks = LookupChecks();
  for (const Check& check : ManyTableChecks()) checks.push_back(check);
  for (const Check& check : RunChecks()) checks.push_back(check);
  for (const Check& check : VocabularyChecks()) checks.push_back(check);
  ThreadPool busy(4, 0), pool(3, 3);
  for (const std::string& isa : AvailableIsas()) {
    SelectIsa(isa);
    int done = 0;
    for (const Check& check : checks) {
      done += small_cases + large_cases + SweepWidths(check, width_cases, busy);
      for (int seed = 0; seed < small_cases; ++seed) RunCase(check, seed, false, true, busy);
      for (int seed = 0; seed < large_cases; ++seed) {
        RunCase(check, seed, true, true, check.races ? busy : pool);
        if (seed % 4 == 0 && !check.races) CompareThreads(check, seed);
      }
    }
    std::printf("%s: %d cases ok\n", isa.c_str(), done);
  }
  CheckFailingTask();
}

}  // namespace
}  // namespace embag::check

int main(int count, char** arguments) try {
  if (count < 4)
    throw std::runtime_error(
        "give the numbers of small cases, of large ones, and of those for a width");
  const std::vector<std::string> expected(arguments + 4, arguments + count);
  if (!expected.empty() && expected != embag::AvailableIsas()) {
    throw std::runtime_error("other instruction sets were found, up to " + embag::ActiveIsa());
  }
  embag::check::CheckAll(std::stoi(arguments[1]), std::stoi(arguments[2]), std::stoi(arguments[3]));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "FAILED: %s\n", error.what());
  return 1;
}
