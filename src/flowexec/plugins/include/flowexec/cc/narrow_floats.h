// This header has the two 16-bit floats. Arithmetic is done in float, and rounded to nearest even.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

namespace flowexec {

// This is a sign, an exponent, and kFractionBits of fraction, laid out as in IEEE 754.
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
  // Dividing by an integer keeps the type, so that a mean has the type of its sum.
  template <typename Count, typename = std::enable_if_t<std::is_integral_v<Count>>>
  friend NarrowFloat operator/(NarrowFloat sum, Count count) {
    return NarrowFloat(static_cast<float>(sum) / count);
  }

#define FX_FUNCTION(name) \
  friend NarrowFloat name(NarrowFloat x) { return NarrowFloat(std::name(static_cast<float>(x))); }
  FX_FUNCTION(abs) FX_FUNCTION(floor) FX_FUNCTION(ceil) FX_FUNCTION(sqrt)
  FX_FUNCTION(exp) FX_FUNCTION(log) FX_FUNCTION(sin) FX_FUNCTION(cos) FX_FUNCTION(tanh)
#undef FX_FUNCTION

 private:
  friend struct std::numeric_limits<NarrowFloat>;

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

  uint16_t bits_ = 0;
};

}  // namespace flowexec

// Without this, every limit would silently be zero.
template <int kFractionBits>
struct std::numeric_limits<flowexec::NarrowFloat<kFractionBits>> {
  using T = flowexec::NarrowFloat<kFractionBits>;

  static constexpr bool is_specialized = true, is_signed = true, has_infinity = true,
                        has_quiet_NaN = true, is_integer = false, is_exact = false;
  static constexpr int radix = 2, digits = kFractionBits + 1;

  static constexpr T denorm_min() { return FromBits(1); }
  static constexpr T min() { return FromBits(T::kOne); }
  static constexpr T epsilon() { return FromBits((T::kBias - kFractionBits) * T::kOne); }
  static constexpr T max() { return FromBits(T::kInfinity - 1); }
  static constexpr T lowest() { return FromBits(T::kSign | (T::kInfinity - 1)); }
  static constexpr T infinity() { return FromBits(T::kInfinity); }
  static constexpr T quiet_NaN() { return FromBits(T::kInfinity | T::kOne / 2); }

 private:
  static constexpr T FromBits(int bits) {
    T value;
    value.bits_ = static_cast<uint16_t>(bits);
    return value;
  }
};
