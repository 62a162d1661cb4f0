#include "ffi/cpu/huge_pages.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <fstream>
#include <mutex>
#include <string>

#ifdef __linux__
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace embag {
namespace {

using Clock = std::chrono::steady_clock;

// A table starts to move once kernels have spent this long on it, so a short program pays nothing.
constexpr std::chrono::milliseconds kFirstWait{20};
// A table that could not be moved, or has been, is tried again after this much more time in
// kernels. A new table may have taken its address.
constexpr std::chrono::milliseconds kNextWait{100};
// A sweep moves each of a table's pages once. Linux does not say whether a page was already huge,
// so a sweep may be wasted. The next one waits this much longer per page, which limits the waste.
constexpr std::chrono::milliseconds kWaitPerPage{4};

std::atomic<bool> huge_pages{true};

// The addresses [first, last) of the huge pages that lie entirely inside an array.
struct Span {
  uintptr_t first = 0;
  uintptr_t last = 0;
};

Span PagesOf(void* data, int64_t bytes) {
  if (!huge_pages || bytes < 2 * kHugePageBytes) return {};
  const auto start = reinterpret_cast<uintptr_t>(data);
  return {(start + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes,
          (start + bytes) / kHugePageBytes * kHugePageBytes};
}

#ifdef __linux__
void Advise(Span span, int advice) {
  madvise(reinterpret_cast<void*>(span.first), span.last - span.first, advice);
}

void Prefer(Span span) { Advise(span, MADV_HUGEPAGE); }

// Whether every small page inside a huge one is resident, anonymous, and mapped by this process
// alone. Moving any other page would read in a file, fill a hole, or copy what a fork shares.
bool IsMovable(uintptr_t page) {
  // The bits of an entry, as proc_pid_pagemap(5) lists them.
  constexpr uint64_t kPresent = 1ull << 63, kFileOrShared = 1ull << 61, kExclusive = 1ull << 56;
  std::array<uint64_t, kHugePageBytes / 4096> entries;
  const int64_t small_bytes = sysconf(_SC_PAGESIZE), count = kHugePageBytes / small_bytes;
  // The file is opened each time, because after a fork an old descriptor would describe the parent.
  const int file = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  const int64_t wanted = count * sizeof(uint64_t);
  const int64_t got = pread(file, entries.data(), wanted, page / small_bytes * sizeof(uint64_t));
  close(file);
  return got == wanted && std::all_of(entries.begin(), entries.begin() + count, [](uint64_t entry) {
           return (entry & (kPresent | kFileOrShared | kExclusive)) == (kPresent | kExclusive);
         });
}

void Move(uintptr_t page) {
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which headers before Linux 6.1 lack
  if (IsMovable(page)) Advise({page, page + kHugePageBytes}, kCollapse);
}

// MADV_COLLAPSE would override a system that has turned huge pages off.
bool SystemAllowsMoves() {
  std::string setting;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), setting);
  return !setting.empty() && setting.find("[never]") == std::string::npos;
}
#else
void Prefer(Span) {}
bool IsMovable(uintptr_t) { return false; }
void Move(uintptr_t) {}
bool SystemAllowsMoves() { return false; }
#endif

const bool kMayMove = SystemAllowsMoves();

// One table's budget for moves. `credit` is the time spent in its visits, less the time spent on
// its moves and its waits. Pages move only while it is positive.
struct Account {
  Span pages;
  uintptr_t next = 0;  // the sweep's next page, or `pages.last` between sweeps
  Clock::duration credit{};
  Clock::time_point last_visit;
};

// One set of a set-associative cache of accounts. A new table evicts the least recently visited.
struct AccountSet {
  std::mutex mutex;
  std::array<Account, 16> accounts;

  Account& For(Span pages) {
    for (Account& account : accounts) {
      if (account.pages.first == pages.first && account.pages.last == pages.last) return account;
    }
    const auto older = [](const Account& a, const Account& b) {
      return a.last_visit < b.last_visit;
    };
    Account& oldest = *std::min_element(accounts.begin(), accounts.end(), older);
    return oldest = {pages, pages.last, -kFirstWait, {}};
  }
};

std::array<AccountSet, 127> account_sets;

}  // namespace

void AdviseHugePages(void* data, int64_t bytes) {
  const Span pages = PagesOf(data, bytes);
  if (pages.first < pages.last) Prefer(pages);
}

TableVisit::TableVisit(const DenseView& table) : table_(table), start_(Clock::now()) {}

TableVisit::~TableVisit() {
  const Span pages = PagesOf(table_.data, table_.Bytes());
  if (pages.first == pages.last || !kMayMove) return;
  AccountSet& set = account_sets[pages.first / kHugePageBytes % account_sets.size()];
  const std::unique_lock<std::mutex> lock(set.mutex, std::try_to_lock);
  if (!lock) return;
  Account& account = set.For(pages);
  account.last_visit = Clock::now();
  account.credit += account.last_visit - start_;
  const int64_t count = (pages.last - pages.first) / kHugePageBytes;
  if (account.credit.count() > 0 && account.next == pages.last) {
    // A sweep starts only if one page, which the clock picks at random, may be moved.
    const uint64_t ticks = start_.time_since_epoch() / std::chrono::microseconds(1);
    if (IsMovable(pages.first + ticks % count * kHugePageBytes)) {
      account.next = pages.first;
    } else {
      account.credit = -kNextWait;
    }
  }
  while (account.credit.count() > 0) {
    const auto start = Clock::now();
    Move(account.next);
    account.credit -= Clock::now() - start;
    account.next += kHugePageBytes;
    if (account.next == pages.last) account.credit = -kNextWait - count * kWaitPerPage;
  }
}

void EnableHugePages(bool enabled) { huge_pages = enabled; }

}  // namespace embag
