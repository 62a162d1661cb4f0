// Turns XLA's buffers into typed views. Every function checks types and shapes, never values, and
// throws a std::invalid_argument that names the operand. An empty buffer is an absent operand.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "ffi/common/jobs.h"
#include "xla/ffi/api/ffi.h"

namespace embag {

using Buffer = xla::ffi::AnyBuffer;
using Buffers = std::vector<Buffer>;
using xla::ffi::DataType;

inline void Require(bool holds, const char* operand, const char* demand) {
  if (!holds) throw std::invalid_argument(std::string(operand) + " must " + demand);
}

inline int64_t Size(Buffer buffer) { return static_cast<int64_t>(buffer.element_count()); }

inline Float FloatType(Buffer buffer, const char* name) {
  switch (buffer.element_type()) {
    case DataType::F16:
      return Float::kF16;
    case DataType::BF16:
      return Float::kBF16;
    case DataType::F32:
      return Float::kF32;
    default:
      Require(buffer.element_type() == DataType::F64, name,
              "be float16, bfloat16, float32 or float64");
      return Float::kF64;
  }
}

// Views any array as a matrix, by merging its axes after the first. The width needs a check of its
// own, because an array without rows takes no memory at any width.
inline DenseView AsRows(Buffer buffer, const char* name, size_t skipped_axes = 0) {
  const auto all = buffer.dimensions();
  const auto shape = all.last(all.size() - skipped_axes);
  Require(shape.size() >= 1, name, "have an axis");
  const int64_t width = shape.size() == 2 ? shape[1] : shape[0] == 0 ? 0 : Size(buffer) / shape[0];
  Require(width <= kMaxWidth, name, "have at most 2^31 - 1 columns");
  Require(shape[0] <= kMaxRows, name, "have at most 2^32 - 1 rows");
  return {buffer.untyped_data(), FloatType(buffer, name), shape[0], width};
}

// Views a table that is changed in place, and should be `width` wide. Under pmap it has an extra
// leading axis of 1. Its size tells that case from a table of one row.
inline DenseView AsTable(Buffer buffer, const char* name, int64_t width) {
  const auto shape = buffer.dimensions();
  return AsRows(buffer, name, shape.size() >= 2 && shape[0] == 1 && Size(buffer) != width);
}

inline DenseView AsDenseView(Buffer buffer, const char* name) {
  Require(buffer.dimensions().size() == 2, name, "have two axes");
  return AsRows(buffer, name);
}

// A table's height comes as an empty array of shape [0, height]. An attribute would not do, because
// the height may be symbolic in an exported program.
inline int64_t AsHeight(Buffer buffer) {
  const auto shape = buffer.dimensions();
  Require(shape.size() == 2 && shape[1] <= kMaxRows, "the height",
          "be the shape [0, rows], with at most 2^32 - 1 rows");
  return shape[1];
}

// Returns whether ids are int64 rather than int32.
inline bool AreWide(Buffer ids) {
  const DataType type = ids.element_type();
  Require(type == DataType::S32 || type == DataType::S64, "ids", "be int32 or int64");
  return type == DataType::S64;
}

inline void* DataOfSize(Buffer buffer, const char* name, int64_t size) {
  Require(Size(buffer) == size, name, "have the size that the other operands imply");
  return buffer.untyped_data();
}

inline int32_t* AsInt32(Buffer buffer, const char* name, int64_t size) {
  Require(buffer.element_type() == DataType::S32, name, "be int32");
  return static_cast<int32_t*>(DataOfSize(buffer, name, size));
}

inline uint32_t* AsUint32(Buffer buffer, const char* name, int64_t size) {
  Require(buffer.element_type() == DataType::U32, name, "be uint32");
  return static_cast<uint32_t*>(DataOfSize(buffer, name, size));
}

// Checks that the features lie inside `matrix`, and that 31 bits can number its elements.
inline Columns AsColumns(const int64_t* starts, int64_t count, int64_t width,
                         const DenseView& matrix) {
  Require(count > 0 && width > 0 && matrix.rows * matrix.width <= kMaxIds &&
              matrix.rows * count <= kMaxIds,
          "the features", "not be empty, nor lie in a matrix of more than 2^31 - 2 elements");
  for (int64_t i = 0; i < count; ++i) {
    Require(0 <= starts[i] && starts[i] <= matrix.width - width, "a feature's columns",
            "lie inside the matrix");
  }
  return {starts, count, width};
}

inline void* AsOptionalFloats(Buffer buffer, const char* name, int64_t size, Float type) {
  if (Size(buffer) == 0) return nullptr;
  Require(FloatType(buffer, name) == type, name, "have the type that the sums run in");
  return DataOfSize(buffer, name, size);
}

}  // namespace embag
