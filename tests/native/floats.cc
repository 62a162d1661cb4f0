#include "tests/native/floats.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace embag::check {
namespace {

struct Format {
  int fraction_bits;
  int bias;

  explicit Format(Float type)
      : fraction_bits(type == Float::kF16 ? 10 : 7), bias(type == Float::kF16 ? 15 : 127) {}

  int Infinity() const { return (2 * bias + 1) << fraction_bits; }

  uint16_t Encode(double value) const {
    if (std::isnan(value)) return Infinity() + 1;
    const int sign = std::signbit(value) << 15;
    if (std::isinf(value)) return sign | Infinity();
    const int exponent = std::max(std::ilogb(value), 1 - bias);
    const int units = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent));
    return sign | std::min(((exponent + bias - 1) << fraction_bits) + units, Infinity());
  }

  double Decode(uint16_t bits) const {
    const int magnitude = bits & 0x7fff, field = std::max(magnitude >> fraction_bits, 1);
    if (magnitude > Infinity()) return NAN;
    const int units = magnitude - ((field - 1) << fraction_bits);
    const double value =
        magnitude == Infinity() ? INFINITY : std::ldexp(units, field - bias - fraction_bits);
    return bits >> 15 ? -value : value;
  }
};

}  // namespace

double Round(double value, Float type) {
  if (SizeOf(type) > 2) return type == Float::kF64 ? value : static_cast<float>(value);
  return Format(type).Decode(Format(type).Encode(value));
}

Floats::Floats(Float type, int64_t rows, int64_t width)
    : memory(rows * width * SizeOf(type), SizeOf(type)), matrix{memory.As(), type, rows, width} {}

void Floats::Set(Numbers numbers) {
  given = std::move(numbers);
  for (int64_t i = 0; i < size(); ++i) {
    if (matrix.type == Float::kF64) {
      memory.As<double>()[i] = given[i];
    } else if (matrix.type == Float::kF32) {
      memory.As<float>()[i] = given[i];
    } else {
      memory.As<uint16_t>()[i] = Format(matrix.type).Encode(given[i]);
    }
  }
}

double Floats::Get(int64_t index) const {
  if (matrix.type == Float::kF64) return memory.As<double>()[index];
  if (matrix.type == Float::kF32) return memory.As<float>()[index];
  return Format(matrix.type).Decode(memory.As<uint16_t>()[index]);
}

}  // namespace embag::check
