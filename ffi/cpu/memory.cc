#include "ffi/cpu/memory.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <fstream>
#include <mutex>
#include <string>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace embag {
namespace {

using Clock = std::chrono::steady_clock;

// The time that visits must take before a table's first move, so that a short program pays nothing.
constexpr std::chrono::milliseconds kFirstWait{20};
// And before the next sweep, which is all but free unless a new table has taken the address.
constexpr std::chrono::milliseconds kNextWait{100};

std::atomic<bool> huge_pages{true};

// The whole huge pages inside an array.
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
bool Advise(Span span, int advice) {
  return madvise(reinterpret_cast<void*>(span.first), span.last - span.first, advice) == 0;
}

void Prefer(Span span) { Advise(span, MADV_HUGEPAGE); }
bool Release(Span span) { return Advise(span, MADV_DONTNEED); }

// MADV_COLLAPSE, which Linux has had since 6.1 and older headers lack. It keeps the contents.
void Move(uintptr_t page) { Advise({page, page + kHugePageBytes}, 25); }

// MADV_COLLAPSE would override a system that has turned huge pages off.
bool SystemAllowsMoves() {
  std::string setting;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), setting);
  return !setting.empty() && setting.find("[never]") == std::string::npos;
}
#else
void Prefer(Span) {}
bool Release(Span) { return false; }
void Move(uintptr_t) {}
bool SystemAllowsMoves() { return false; }
#endif

const bool kMayMove = SystemAllowsMoves();

struct Account {
  Span pages;
  uintptr_t next = 0;
  Clock::duration credit{};
  Clock::time_point last_visit;
};

// The accounts of the tables visited last, in sets chosen by address.
struct AccountSet {
  std::mutex mutex;
  std::array<Account, 16> accounts;

  Account& For(Span pages) {
    for (Account& own : accounts) {
      if (own.pages.first == pages.first && own.pages.last == pages.last) return own;
    }
    const auto older = [](const Account& a, const Account& b) {
      return a.last_visit < b.last_visit;
    };
    Account& oldest = *std::min_element(accounts.begin(), accounts.end(), older);
    return oldest = {pages, pages.first, -kFirstWait, {}};
  }
};

std::array<AccountSet, 127> account_sets;

}  // namespace

void AdviseHugePages(void* data, int64_t bytes) {
  const Span pages = PagesOf(data, bytes);
  if (pages.first < pages.last) Prefer(pages);
}

void ClearUnused(void* data, int64_t bytes) {
  if (bytes == 0) return;
  const Span pages = PagesOf(data, bytes);
  const auto start = reinterpret_cast<uintptr_t>(data);
  if (pages.first < pages.last && Release(pages)) {
    std::memset(data, 0, pages.first - start);
    std::memset(reinterpret_cast<void*>(pages.last), 0, start + bytes - pages.last);
  } else {
    std::memset(data, 0, bytes);
  }
}

TableVisit::TableVisit(const Matrix& table) : table_(table), start_(Clock::now()) {}

TableVisit::~TableVisit() {
  const Span pages = PagesOf(table_.data, table_.Bytes());
  if (pages.first == pages.last || !kMayMove) return;
  AccountSet& set = account_sets[pages.first / kHugePageBytes % account_sets.size()];
  const std::unique_lock<std::mutex> lock(set.mutex, std::try_to_lock);
  if (!lock) return;
  Account& account = set.For(pages);
  account.last_visit = Clock::now();
  account.credit += account.last_visit - start_;
  while (account.credit.count() > 0) {
    const auto start = Clock::now();
    Move(account.next);
    account.credit -= Clock::now() - start;
    if ((account.next += kHugePageBytes) < pages.last) continue;
    account.next = pages.first;
    account.credit = -kNextWait;
  }
}

void EnableHugePages(bool enabled) { huge_pages = enabled; }

}  // namespace embag
