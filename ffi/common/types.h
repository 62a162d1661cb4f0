// Element types, and the plain views of operands that every back end works on.
#pragma once

#include <cstdint>

// Marks a function that kernels may share. The CPU's kernels are compiled once per instruction set,
// so a shared function must leave no out-of-line copy: the linker could otherwise pick its AVX-512
// copy for every caller.
#ifdef __CUDACC__
#define EMBAG_INLINE __host__ __device__ __forceinline__
#else
#define EMBAG_INLINE inline __attribute__((always_inline))
#endif

namespace embag {

// Positions and bag numbers are 32-bit, and a sort key holds a row in 32 bits.
inline constexpr int64_t kMaxIds = INT32_MAX - 1;
inline constexpr int64_t kMaxRows = UINT32_MAX;
inline constexpr int64_t kMaxWidth = INT32_MAX;

inline constexpr int64_t kLineBytes = 64;  // of the CPU's caches

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The element type of a quantized table: one byte of a row. A row has a code of kBits for each
// column, packed from the low bits up, and then a scale and an offset: float32 for 8 bits, and
// float16 for fewer. A column's value is code * scale + offset. With kAnyBits, the number of bits
// comes from the table's Float type at run time.
template <int kBits>
struct Codes {
  uint8_t byte;
};
inline constexpr int kAnyBits = 0;

// An element type. The quantized types, kQ8 to kQ2, occur only in tables that are not written.
enum class Float : uint8_t { kF16, kBF16, kF32, kF64, kQ8, kQ4, kQ2 };

// The bits of a code, or 0 for a type that is not quantized.
EMBAG_INLINE constexpr int CodeBits(Float type) {
  return type == Float::kQ8 ? 8 : type == Float::kQ4 ? 4 : type == Float::kQ2 ? 2 : 0;
}

EMBAG_INLINE constexpr int64_t ScaleAndOffsetBytes(int bits) { return bits == 8 ? 8 : 4; }

EMBAG_INLINE constexpr int64_t SizeOf(Float type) {
  return type == Float::kF64 ? 8 : type == Float::kF32 ? 4 : type < Float::kF32 ? 2 : 1;
}

// A row-major matrix. A vector is one column.
struct DenseView {
  void* data = nullptr;
  Float type = Float::kF32;
  int64_t rows = 0;
  int64_t width = 0;
  // The distance between rows: in elements, or in bytes for a quantized table. It exceeds the width
  // in a view of some of a matrix's columns.
  int64_t stride = width;

  EMBAG_INLINE int64_t RowBytes() const {
    return type > Float::kF64 ? stride : width * SizeOf(type);
  }
  EMBAG_INLINE int64_t Bytes() const { return rows * RowBytes(); }
  EMBAG_INLINE char* Row(int64_t row, int64_t column = 0) const {
    return static_cast<char*>(data) + (row * stride + column) * SizeOf(type);
  }
  EMBAG_INLINE DenseView Block(int64_t row, int64_t column, int64_t height, int64_t columns) const {
    return {data ? Row(row, column) : nullptr, type, height, columns, stride};
  }
};

// A batch of bags, as the index arrays of a CSR matrix: bag b holds the ids at positions offsets[b]
// to offsets[b + 1] - 1. An id is "valid" if it names a row of the table and is not padding. It is
// "bad" if it lies outside the table and is not padding.
struct BagCSR {
  const void* ids = nullptr;
  bool wide_ids = false;  // int64 rather than int32
  int64_t num_ids = 0;
  int64_t num_bags = 0;
  const int32_t* offsets = nullptr;  // num_bags + 1 entries; null when all bags hold bag_size ids
  int64_t bag_size = 0;
  int64_t num_rows = 0;
  bool has_padding = false;
  int64_t padding = -1;  // may lie outside the table; -1 when has_padding is false
  // True if one of our kernels made the offsets. CUDA then skips checking them, and stays inside
  // its arrays even if they are bad. The CPU always checks them.
  bool offsets_checked = false;

  EMBAG_INLINE int64_t Begin(int64_t bag) const { return offsets ? offsets[bag] : bag * bag_size; }
  // The closing offset. No id at or past it may be read.
  EMBAG_INLINE int64_t End() const { return Begin(num_bags); }
  EMBAG_INLINE int64_t Id(int64_t position) const {
    return wide_ids ? static_cast<const int64_t*>(ids)[position]
                    : static_cast<const int32_t*>(ids)[position];
  }
  EMBAG_INLINE bool InRange(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(num_rows);
  }
  EMBAG_INLINE bool IsValid(int64_t id) const { return InRange(id) && id != padding; }
  EMBAG_INLINE bool IsBad(int64_t id) const {
    return !InRange(id) && !(has_padding && id == padding);
  }
};

// Binary search: returns the first i below `count` for which reached(i) is true, or else `count`.
// Once true, `reached` must stay true for every larger i. `count` is at most kMaxIds.
template <typename Predicate>
EMBAG_INLINE int64_t FirstOf(int64_t count, Predicate reached) {
  uint32_t low = 0, high = count;
  while (low < high) {
    const uint32_t middle = (low + high) / 2;
    if (reached(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

}  // namespace embag
