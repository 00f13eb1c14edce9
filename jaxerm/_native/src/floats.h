// Vectors of float32, which make products twice as fast where their digits are enough.
//
// A register has two floats for each lane. So it can hold a lane's numbers for two adjacent
// columns.
#pragma once

#include "lanes.h"

namespace jaxerm {

enum class Precision { kDouble, kSingle };

using Floats = float __attribute__((vector_size(sizeof(Lanes))));
constexpr Index kFloats = 2 * kLanes;
constexpr double kSingleEpsilon = std::numeric_limits<float>::epsilon();
// Smaller factors count as zero, since products that underflow are slow.
constexpr double kLeastSingle = 0x1p-80;

// Two floats that all lanes share.
struct [[gnu::may_alias]] Pair {
  double bits;
};

inline Floats operator*(Pair pair, Floats b) {
  return std::bit_cast<Floats>(broadcast(pair.bits)) * b;
}

// Returns the entries of a in the order that `place` gives.
template <class Place>
Floats permuted(Floats a, Place /*place*/) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return Floats{a[Place()(kIndex)]...};
  }
  (std::make_index_sequence<kFloats>());
}

// Reads kFloats consecutive numbers.
inline Floats load_floats(const float* entries) {
  Floats read;
  std::memcpy(&read, entries, sizeof read);
  return read;
}

using TwoRegisters = double __attribute__((vector_size(2 * sizeof(Lanes))));

// Rounds a and then b.
inline Floats joined(Lanes a, Lanes b) {
  const std::array both{a, b};
  TwoRegisters wide;
  std::memcpy(&wide, both.data(), sizeof wide);
  return __builtin_convertvector(wide, Floats);
}

// Undoes `joined`.
inline std::array<Lanes, 2> halves(Floats a) {
  const auto wide = __builtin_convertvector(a, TwoRegisters);
  std::array<Lanes, 2> both;
  std::memcpy(both.data(), &wide, sizeof wide);
  return both;
}

// Gives each lane its entries of a and b.
inline Floats paired(Lanes a, Lanes b) {
  return permuted(joined(a, b), [](size_t k) { return k / 2 + k % 2 * kLanes; });
}

// Undoes `paired`.
inline std::array<Lanes, 2> unpaired(Floats a) {
  return halves(permuted(a, [](size_t k) { return 2 * (k % kLanes) + k / kLanes; }));
}

// Gives each lane two copies of its entry.
inline Floats twice(Lanes a) {
  const Lanes kept = abs(a) < kLeastSingle ? kZero : a;
  return paired(kept, kept);
}

// Gives each lane two copies of its first or second entry.
template <size_t kWhich>
Floats twice(Floats a) {
  return permuted(a, [](size_t k) { return k / 2 * 2 + kWhich; });
}

}  // namespace jaxerm
