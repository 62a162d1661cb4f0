// Reads a table's rows. RowOf gives a cursor into a row, which Load reads from and `+` moves by
// columns. For floats it is a pointer. For a quantized table it is a CodedRow, which hides the
// layout from the kernels.
#pragma once

#include "ffi/cpu/simd/vector.h"

namespace embag::EMBAG_ISA {

template <typename Element>
inline constexpr bool kIsCodes = false;
template <int kBits>
inline constexpr bool kIsCodes<Codes<kBits>> = true;

template <typename Element>
inline constexpr int kMostBits = 8 * sizeof(Element);
template <int kBits>
inline constexpr int kMostBits<Codes<kBits>> = kBits == kAnyBits ? 8 : kBits;

// Returns the bytes that this many columns take, rounded down.
template <typename Element>
EMBAG_INLINE int64_t BytesOf(const DenseView& table, uint64_t columns) {
  if constexpr (!kIsCodes<Element>) return columns * sizeof(Element);
  return columns *
         (std::is_same_v<Element, Codes<kAnyBits>> ? CodeBits(table.type) : kMostBits<Element>) / 8;
}

// Returns the N codes that start `shift` bits into the byte at `from`. Its loads may reach past the
// codes, into the row's scale and offset.
template <int kBits, int N>
EMBAG_INLINE Vec<float, N> Unpack(const uint8_t* from, int shift) {
  using Ints = Vec<int32_t, N>;
  using Floats = Vec<float, N>;
  if constexpr (kBits == 8) {
    return __builtin_convertvector(LoadBits8<N>(from), Floats);
  } else {
    const auto word = [&](const uint8_t* at) -> int32_t {
      return N * kBits < 32 || shift == 0 ? LoadBytes<uint32_t>(at) >> shift
                                          : LoadBytes<uint64_t>(at) >> shift;
    };
    Ints lanes{};
    EMBAG_UNROLL for (int lane = 0; lane < N; ++lane) lanes[lane] = lane * kBits;
    const Ints mask = Splat<Ints>((1 << kBits) - 1);
    Ints words = Splat<Ints>(word(from));
    if constexpr (N * kBits > 32) words = lanes < 32 ? words : Splat<Ints>(word(from + 4));
    if constexpr (N > 4) {
      return __builtin_convertvector((words >> (lanes & 31)) & mask, Floats);
    } else {  // SSE2 cannot shift lanes by different counts, so this multiplies by powers of two.
      const Floats unshift = 1 / __builtin_convertvector(Splat<Ints>(1) << lanes, Floats);
      return __builtin_convertvector(words & (mask << lanes), Floats) * unshift;
    }
  }
}

// A cursor into a quantized row. Unless kBits is kAnyBits, it may only be moved by whole bytes.
template <int kBits>
struct CodedRow {
  const uint8_t* codes;
  float scale;
  float offset;
  int bits;
  int shift = 0;

  EMBAG_INLINE CodedRow operator+(uint64_t columns) const {
    if constexpr (kBits == kAnyBits) {
      const uint64_t moved = shift + columns * bits;
      return {codes + moved / 8, scale, offset, bits, static_cast<int>(moved % 8)};
    } else {
      return {codes + columns / (8 / kBits), scale, offset, kBits};
    }
  }

  template <typename Sum, int N>
  EMBAG_INLINE Vec<Sum, N> LoadCodes() const {
    const auto values = bits == 8   ? Unpack<8, N>(codes, 0)
                        : bits == 4 ? Unpack<4, N>(codes, shift)
                                    : Unpack<2, N>(codes, shift);
    return __builtin_convertvector(values, Vec<Sum, N>);
  }
};

template <typename Sum, int N, int kBits>
EMBAG_INLINE Vec<Sum, N> Load(const CodedRow<kBits>& row) {
  const auto values = row.template LoadCodes<float, N>() * row.scale + row.offset;
  return __builtin_convertvector(values, Vec<Sum, N>);
}

template <typename Element>
EMBAG_INLINE const Element* RowOf(const Element* first, const DenseView& table, int64_t id) {
  return first + id * table.stride;
}

template <int kBits>
EMBAG_INLINE CodedRow<kBits> RowOf(const Codes<kBits>* first, const DenseView& table, int64_t id) {
  const int bits = kBits == kAnyBits ? CodeBits(table.type) : kBits;
  const auto* codes = reinterpret_cast<const uint8_t*>(first) + id * table.stride;
  const uint8_t* end = codes + table.stride - ScaleAndOffsetBytes(bits);
  if (bits == 8) return {codes, LoadBytes<float>(end), LoadBytes<float>(end + 4), bits};
  const uint64_t halves = LoadBytes<uint32_t>(end);
  const auto pair = Widen<4>(reinterpret_cast<const Half*>(&halves));
  return {codes, pair[0], pair[1], bits};
}

}  // namespace embag::EMBAG_ISA
