// The two 16-bit floats. Arithmetic goes through float, and rounds back to the nearest, or even.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>

namespace flowexec {

// A sign, an exponent, and kFractionBits of fraction, laid out as IEEE 754 has it.
template <int kFractionBits>
class NarrowFloat {
 public:
  NarrowFloat() = default;
  template <typename T, typename = std::enable_if_t<std::is_constructible_v<float, T>>>
  explicit NarrowFloat(T value) : bits_(Encode(static_cast<float>(value))) {}

  operator float() const {
    const int exponent = (bits_ & kInfinity) >> kFractionBits, fraction = bits_ & (kOne - 1);
    float size = fraction ? NAN : INFINITY;
    if ((bits_ & kInfinity) != kInfinity) {
      size = std::ldexp(static_cast<float>(exponent ? kOne + fraction : fraction),
                        std::max(exponent, 1) - kBias - kFractionBits);
    }
    return bits_ & kSign ? -size : size;
  }

  NarrowFloat operator-() const { return NarrowFloat(-static_cast<float>(*this)); }
#define FX_ARITHMETIC(op)                                               \
  friend NarrowFloat operator op(NarrowFloat a, NarrowFloat b) {        \
    return NarrowFloat(static_cast<float>(a) op static_cast<float>(b)); \
  }                                                                     \
  NarrowFloat& operator op##=(NarrowFloat other) { return *this = *this op other; }
  FX_ARITHMETIC(+)
  FX_ARITHMETIC(-)
  FX_ARITHMETIC(*)
  FX_ARITHMETIC(/)
#undef FX_ARITHMETIC

 private:
  static constexpr int kSign = 0x8000, kOne = 1 << kFractionBits, kInfinity = kSign - kOne;
  static constexpr int kBias = kInfinity >> (kFractionBits + 1);

  static uint16_t Encode(float value) {
    const float size = std::fabs(value);
    int bits = std::isnan(size) ? kInfinity | kOne / 2 : kInfinity;
    if (std::isfinite(size)) {
      // The leading one adds 1 to the exponent field, and so does a carry out of the fraction.
      const int exponent = size == 0 ? 1 - kBias : std::max(std::ilogb(size), 1 - kBias);
      const int units = static_cast<int>(std::rint(std::ldexp(size, kFractionBits - exponent)));
      bits = std::min((exponent + kBias - 1) * kOne + units, kInfinity);
    }
    return static_cast<uint16_t>(std::signbit(value) ? bits | kSign : bits);
  }

  uint16_t bits_;
};

}  // namespace flowexec
