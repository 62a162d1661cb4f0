// Reads a thread's columns of a table's row. Only this file knows the layout of quantized rows.
#pragma once

#include "ffi/cuda/kernels/pack.cuh"

namespace embag::cuda {

// A matrix that is only read. With the stride in bytes, a row's address takes two multiply-adds.
struct Table {
  const uint8_t* data;
  int64_t stride;
  Float type;

  explicit Table(const DenseView& view)
      : data(static_cast<const uint8_t*>(view.data)),
        stride(view.stride * SizeOf(view.type)),
        type(view.type) {}
};

// Up to four codes, as they were loaded. They are decoded later, so that several rows' loads can be
// in flight together.
template <int N>
struct CodePack {
  uint32_t codes;
  uint32_t scale;  // With codes of fewer than 8 bits, its upper half is the offset.
  uint32_t offset;
};

template <typename Element>
inline constexpr bool kIsCodes = std::is_same_v<Element, Codes<kAnyBits>>;

// Pairs of 16-bit floats, as they were loaded. nvcc would split a Pack of them as soon as it is
// read, which waits for the load and takes twice the registers.
template <typename Element, int N>
struct PairPack {
  Pack<uint32_t, N / 2> pairs;
};

template <typename Element, int N>
using FloatPack =
    std::conditional_t<sizeof(Element) == 2 && N % 2 == 0, PairPack<Element, N>, Pack<Element, N>>;

template <typename Element, int N>
using RowPack = std::conditional_t<kIsCodes<Element>, CodePack<N>, FloatPack<Element, N>>;

// A quantized row may start at any byte.
EMBAG_DEVICE uint32_t ReadWord(const uint8_t* from) {
  if (reinterpret_cast<uintptr_t>(from) % 4 == 0) return Read<uint32_t>(from);
  return from[0] | from[1] << 8 | from[2] << 16 | uint32_t{from[3]} << 24;
}

// Loads N columns of a row, for Decode. If `wanted` is false it reads nothing and gives zeros. In a
// quantized table, `column` must be a multiple of N.
template <typename Element, int N>
EMBAG_DEVICE RowPack<Element, N> ReadRow(const Table& table, uint32_t row, int64_t column,
                                         bool wanted = true) {
  if constexpr (kIsCodes<Element>) {
    if (!wanted) return {};
    const int bits = CodeBits(table.type);
    const uint8_t* first = table.data + row * table.stride;
    const uint8_t *at = first + (column * bits >> 3), *end = first + table.stride;
    if (bits == 8) return {N == 4 ? ReadWord(at) : *at, ReadWord(end - 8), ReadWord(end - 4)};
    const uint32_t codes = N * bits == 16 ? at[0] | at[1] << 8 : at[0];
    return {codes >> (column * bits & 7), ReadWord(end - 4), 0};
  } else {
    const uint8_t* first = table.data + column * sizeof(Element) + row * table.stride;
    return wanted ? Read<RowPack<Element, N>>(first) : RowPack<Element, N>{};
  }
}

template <typename Sum, typename Element, int N>
EMBAG_DEVICE Pack<Sum, N> Decode(const Pack<Element, N>& pack, Float) {
  return ConvertAll<Sum>(pack);
}

template <typename Sum, typename Element, int N>
EMBAG_DEVICE Pack<Sum, N> Decode(const PairPack<Element, N>& pack, Float) {
  Pack<Sum, N> values;
  EMBAG_UNROLL for (int lane = 0; lane < N; ++lane) {
    const uint32_t pair = pack.pairs[lane / 2];
    if constexpr (std::is_same_v<Element, BFloat16>) {  // A bfloat16 is a float32's upper half.
      values[lane] = __uint_as_float(lane % 2 ? pair & 0xffff0000 : pair << 16);
    } else {
      values[lane] = Convert<Sum>(Element{static_cast<uint16_t>(pair >> lane % 2 * 16)});
    }
  }
  return values;
}

template <typename Sum, int N>
EMBAG_DEVICE Pack<Sum, N> Decode(const CodePack<N>& pack, Float type) {
  const int bits = CodeBits(type);
  float scale, offset;
  memcpy(&scale, &pack.scale, 4);
  memcpy(&offset, &pack.offset, 4);
  if (bits < 8) {
    scale = Convert<float>(Half{static_cast<uint16_t>(pack.scale)});
    offset = Convert<float>(Half{static_cast<uint16_t>(pack.scale >> 16)});
  }
  Pack<Sum, N> values;
  EMBAG_UNROLL for (int lane = 0; lane < N; ++lane) {
    values[lane] =
        static_cast<float>(pack.codes >> lane * bits & ((1 << bits) - 1)) * scale + offset;
  }
  return values;
}

}  // namespace embag::cuda
