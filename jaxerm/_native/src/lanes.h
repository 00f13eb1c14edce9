// The vector type and its arithmetic. Nothing else depends on the instruction set.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "interface.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace jaxerm {

#if defined(__AVX512F__)
constexpr Index kLanes = 8;
constexpr Index kRegisters = 32;
#elif defined(__AVX2__)
constexpr Index kLanes = 4;
constexpr Index kRegisters = 16;
#else
constexpr Index kLanes = 2;
constexpr Index kRegisters = 16;
#endif

// One register of doubles. Arithmetic, comparisons and `mask ? a : b` act lane by lane.
using Lanes = double __attribute__((vector_size(sizeof(double) * kLanes)));
using Mask = decltype(Lanes{} < Lanes{});

// Aligns by hand, since aligned allocations miss the C library's cache of small blocks.
template <class Entry>
struct Allocator {
  using value_type = Entry;

  Allocator() = default;
  template <class Other>
  explicit Allocator(const Allocator<Other>& /*other*/) {}
  bool operator==(const Allocator& other) const = default;

  // The byte before the entries tells how far they are from the start of the block.
  static Entry* allocate(size_t count) {
    auto* block = static_cast<unsigned char*>(::operator new((count + 1) * sizeof(Entry)));
    const size_t skip = sizeof(Entry) - std::bit_cast<std::uintptr_t>(block) % sizeof(Entry);
    block[skip - 1] = static_cast<unsigned char>(skip);
    return static_cast<Entry*>(static_cast<void*>(block + skip));
  }
  static void deallocate(Entry* entries, size_t /*count*/) {
    auto* start = static_cast<unsigned char*>(static_cast<void*>(entries));
    ::operator delete(start - start[-1]);
  }
};

using Vector = std::vector<Lanes, Allocator<Lanes>>;
using Masks = std::vector<Mask, Allocator<Mask>>;
using Span = std::span<Lanes>;
using ConstSpan = std::span<const Lanes>;

constexpr double kEpsilon = std::numeric_limits<double>::epsilon();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr Lanes kZero{};
constexpr Lanes kOne = kZero + 1;
constexpr Lanes kInfinite = kZero + kInfinity;
constexpr Mask kNone{};
constexpr Mask kAll = ~kNone;

inline Lanes broadcast(double value) { return value - kZero; }
inline Lanes max(Lanes a, Lanes b) { return a > b ? a : b; }
inline Lanes min(Lanes a, Lanes b) { return a < b ? a : b; }
inline Lanes clip(Lanes a, Lanes low, Lanes high) { return min(high, max(low, a)); }
inline Lanes abs(Lanes a) {
  return std::bit_cast<Lanes>(std::bit_cast<Mask>(a) & std::numeric_limits<Index>::max());
}
inline Lanes sign(Lanes a) { return a > 0 ? kOne : (a < 0 ? -kOne : kZero); }
inline double clip(double a, double low, double high) { return std::min(std::max(a, low), high); }
inline double abs(double a) { return std::abs(a); }
inline double sign(double a) { return a > 0 ? 1 : (a < 0 ? -1 : 0); }
inline Lanes indicator(Mask mask) { return mask ? kOne : kZero; }
inline Mask is_finite(Lanes a) { return abs(a) < kInfinity; }
// Returns a / b, or 0 unless b is positive.
inline Lanes ratio(Lanes a, Lanes b) { return b > 0 ? a / b : kZero; }

inline Lanes dot(ConstSpan a, ConstSpan b) {
  Lanes total = kZero;
  for (size_t j = 0; j < a.size(); ++j) total += a[j] * b[j];
  return total;
}

// Adds factor · a to b.
inline void add_multiple(Lanes factor, ConstSpan a, Span b) {
  for (size_t j = 0; j < a.size(); ++j) b[j] += factor * a[j];
}

// Copies a to b in the marked lanes.
inline void assign(Mask mask, ConstSpan a, Span b) {
  for (size_t j = 0; j < a.size(); ++j) b[j] = mask ? a[j] : b[j];
}

// Views vectors as their consecutive lanes.
inline double* scalars(Span a) { return static_cast<double*>(static_cast<void*>(a.data())); }
inline const double* scalars(ConstSpan a) {
  return static_cast<const double*>(static_cast<const void*>(a.data()));
}

// Returns every other lane of a and then of b, from lane kFirst on.
template <Index kFirst>
Lanes every_other(Lanes a, Lanes b) {
  return [&]<size_t... kLane>(std::index_sequence<kLane...>) {
    return Lanes{(2 * kLane < kLanes ? a : b)[(2 * kLane + kFirst) % kLanes]...};
  }
  (std::make_index_sequence<kLanes>());
}

using Square = std::array<Lanes, kLanes>;

inline Square transposed(Square rows) {
#pragma GCC unroll 3
  for (Index width = kLanes; width > 1; width /= 2) {
    const Square old = rows;
#pragma GCC unroll 4
    for (Index i = 0; i < kLanes / 2; ++i) {
      rows[i] = every_other<0>(old[2 * i], old[2 * i + 1]);
      rows[i + kLanes / 2] = every_other<1>(old[2 * i], old[2 * i + 1]);
    }
  }
  return rows;
}

// Returns the sum of the lanes of rows[i] in lane i.
inline Lanes row_sums(Square rows) {
#pragma GCC unroll 3
  for (Index width = kLanes; width > 1; width /= 2) {
#pragma GCC unroll 4
    for (Index i = 0; i < width / 2; ++i) {
      const Lanes a = rows[2 * i];
      const Lanes b = rows[2 * i + 1];
      rows[i] = every_other<0>(a, b) + every_other<1>(a, b);
    }
  }
  return rows[0];
}

// Builds a vector from a function of the lane.
template <class Function>
Lanes by_lane(Function function) {
  Lanes result{};
#pragma GCC unroll 8
  for (Index lane = 0; lane < kLanes; ++lane) result[lane] = function(lane);
  return result;
}

// Reads kLanes consecutive numbers.
inline Lanes load(const double* entries) {
  Lanes read;
  std::memcpy(&read, entries, sizeof read);
  return read;
}

#if defined(__AVX512F__)
inline Lanes load(const float* entries) {
  return _mm512_maskz_cvtps_pd(-1, _mm256_loadu_ps(entries));
}
inline Lanes sqrt(Lanes a) { return _mm512_maskz_sqrt_pd(-1, a); }
// Sets bit k if lane k is marked.
inline unsigned bits_of(Mask mask) { return _mm512_movepi64_mask(std::bit_cast<__m512i>(mask)); }
#elif defined(__AVX2__)
inline Lanes load(const float* entries) { return _mm256_cvtps_pd(_mm_loadu_ps(entries)); }
inline Lanes sqrt(Lanes a) { return _mm256_sqrt_pd(a); }
inline unsigned bits_of(Mask mask) { return _mm256_movemask_pd(std::bit_cast<Lanes>(mask)); }
#else
inline Lanes load(const float* entries) { return Lanes{entries[0], entries[1]}; }
inline Lanes sqrt(Lanes a) { return Lanes{std::sqrt(a[0]), std::sqrt(a[1])}; }
inline unsigned bits_of(Mask mask) { return (mask[0] & 1) | (mask[1] & 2); }
#endif

inline bool any(Mask mask) { return bits_of(mask) != 0; }

// Rounds to float32. Without the volatile, GCC 12 drops the two conversions as if they cancelled.
inline Lanes to_single_precision(Lanes a) {
  return by_lane([&](Index lane) {
    const volatile auto rounded = static_cast<float>(a[lane]);
    return static_cast<double>(rounded);
  });
}

// Combines the lanes in order.
template <class Combine>
double fold(Lanes a, Combine combine) {
  Lanes result = broadcast(a[0]);
  for (Index lane = 1; lane < kLanes; ++lane) result = combine(result, broadcast(a[lane]));
  return result[0];
}

inline double sum_of_lanes(Lanes a) { return fold(a, std::plus<>()); }
// It is quicker than `sum_of_lanes`, and rounds otherwise.
inline double sum_in_pairs(Lanes a) {
#pragma GCC unroll 3
  for (Index width = kLanes; width > 1; width /= 2) a = every_other<0>(a, a) + every_other<1>(a, a);
  return a[0];
}
inline double largest_lane(Lanes a) { return fold(a, max); }

constexpr Index ceil_divide(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_divide(a, b) * b; }

}  // namespace jaxerm
