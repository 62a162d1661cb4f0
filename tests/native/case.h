// One seeded case: it draws operands, and judges results.
#pragma once

#include <initializer_list>
#include <optional>
#include <random>
#include <string>

#include "ffi/cpu/parallel.h"
#include "tests/native/floats.h"

namespace embag::check {

struct Sizes {
  int64_t rows;
  int64_t width;
  int64_t ids;
};

inline constexpr auto kTypes = {Float::kF16, Float::kBF16, Float::kF32, Float::kF64};

class Case {
 public:
  // A large case has work for several threads. An exact case holds small integers, whose sums are
  // the same in any order, and throws on a wrong result. An inexact one only digests its results,
  // so that runs on different numbers of threads can be compared.
  Case(uint64_t seed, bool large, bool exact, Threads& pool);

  // Makes a small case have this width and this type, and some rows and ids.
  void Fix(int64_t width, Float type) {
    sizes = {9, width, 30};
    type_ = type;
  }

  int64_t Below(int64_t limit) { return limit > 0 ? random_() % limit : 0; }
  bool OneIn(int64_t count) { return Below(count) == 0; }
  template <typename T>
  T Among(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }

  Float AnyType() { return type_ ? *type_ : Among(kTypes); }
  Float SumType(Float a = Float::kF32, Float b = Float::kF32);
  Floats Values(Float type, int64_t rows, int64_t width, bool finite = false);
  // A table that is only read. It may be quantized.
  Floats Table();
  // These two may be absent.
  Floats Weights(Float type, int64_t count);
  Floats Divisors(Float type, int64_t count);
  // Rows of a table, with hot ones and with ids that lie outside it.
  std::vector<int64_t> Ids(int64_t count, int64_t rows, bool wide);
  int64_t Garbage(int64_t limit, bool wide);

  // `error` is relative, and is allowed beside one rounding to the array's type.
  void Expect(const char* name, const Floats& got, const Numbers& want, double error = 0);
  void Expect(const char* name, const Memory& got, const std::vector<int32_t>& want);
  uint64_t digest() const { return digest_; }

 private:
  void Digest(const Memory& memory);
  [[noreturn]] void Fail(const char* name, int64_t index, double got, double want) const;

  std::mt19937_64 random_;
  bool exact_;
  std::optional<Float> type_;
  uint64_t digest_ = 0;

 public:
  Threads& threads;
  Sizes sizes;
};

struct Check {
  const char* name;
  void (*run)(Case&);
  bool races = false;  // Corrupt operands may make two threads write one row.
};

std::vector<Check> LookupChecks();
std::vector<Check> ManyTableChecks();
std::vector<Check> RunChecks();
std::vector<Check> VocabularyChecks();

double NormOf(const double* row, int64_t width, double p);

}  // namespace embag::check
