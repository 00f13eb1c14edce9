// The exponential and the logarithm of a vector, each within a few ε.
#pragma once

#include <numbers>

#include "lanes.h"

namespace jaxerm {

using Bits = std::uint64_t __attribute__((vector_size(sizeof(Lanes))));

// Adding it to a small number leaves the nearest integer in the low bits.
constexpr double kRounder = 0x1.8p52;

// Evaluates Σ coefficients[k] xᵏ for an even count, as two chains that run side by side.
template <size_t kCount>
Lanes polynomial(Lanes x, const std::array<double, kCount>& coefficients) {
  const Lanes square = x * x;
  Lanes even = broadcast(coefficients[kCount - 2]);
  Lanes odd = broadcast(coefficients[kCount - 1]);
#pragma GCC unroll 8
  for (size_t k = 4; k <= kCount; k += 2) {
    even = even * square + coefficients[kCount - k];
    odd = odd * square + coefficients[kCount - k + 1];
  }
  return odd * x + even;
}

struct Exponential {
  Lanes value;     // exp(x), which never falls below exp(-708).
  Lanes less_one;  // exp(x) - 1
};

constexpr double kLargestExponent = 708;

// For x <= kLargestExponent.
[[gnu::always_inline]] inline Exponential bounded_exp(Lanes x) {
  constexpr double kLog2High = 0x1.62e42feep-1;
  constexpr double kLog2Low = 0x1.a39ef35793c76p-33;
  static constexpr auto kSeries = [] {  // That of (exp(r) - 1)/r, enough for |r| <= log(2)/2.
    std::array<double, 12> terms{1};
    for (size_t k = 1; k < terms.size(); ++k) terms[k] = terms[k - 1] / static_cast<double>(k + 1);
    return terms;
  }();
  const Lanes within = max(broadcast(-kLargestExponent), x);
  const Lanes shifted = within * std::numbers::log2e + kRounder;
  const Lanes k = shifted - kRounder;
  const Lanes r = within - k * kLog2High - k * kLog2Low;
  const auto power = std::bit_cast<Lanes>((std::bit_cast<Bits>(shifted) + 1023) << 52);
  const Lanes rest = power * r * polynomial(r, kSeries);
  return {rest + power, rest + (power - 1)};
}

[[gnu::always_inline]] inline Exponential exp(Lanes x) {
  const Exponential found = bounded_exp(x);
  const Mask overflows = x > kLargestExponent;
  return {overflows ? kInfinite : found.value, overflows ? kInfinite : found.less_one};
}

// Returns log(1 + x) for x in [0, 1], by the series of 2 atanh.
[[gnu::always_inline]] inline Lanes small_log1p(Lanes x) {
  static constexpr auto kSeries = [] {
    std::array<double, 10> terms{};
    for (size_t k = 0; k < terms.size(); ++k) terms[k] = 2 / static_cast<double>(2 * k + 1);
    return terms;
  }();
  const Mask halved = x > std::numbers::sqrt2 - 1;
  const Lanes s = (halved ? x - 1 : x) / (halved ? x + 3 : x + 2);
  return s * polynomial(s * s, kSeries) + (halved ? broadcast(std::numbers::ln2) : kZero);
}

// For a finite x > 0. The error is a few ε of 1 + |log x|.
inline Lanes log(Lanes x) {
  const Mask is_tiny = x < 0x1p-1000;
  const auto bits = std::bit_cast<Bits>(is_tiny ? x * 0x1p100 : x);
  const auto biased = std::bit_cast<Lanes>((bits >> 52) + std::bit_cast<Bits>(kZero + kRounder));
  const Lanes exponent = biased - (is_tiny ? kZero + (kRounder + 1123) : kZero + (kRounder + 1023));
  const auto mantissa = std::bit_cast<Lanes>((bits << 12 >> 12) | std::bit_cast<Bits>(kOne));
  return exponent * std::numbers::ln2 + small_log1p(mantissa - 1);
}

// For x >= 0. It keeps a NaN.
inline Lanes log1p(Lanes x) { return x > 1 ? log(1 + x) : small_log1p(x); }

}  // namespace jaxerm
