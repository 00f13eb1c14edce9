// The products Xᵀσ for a block of pairwise independent sign vectors, in one pass over X.
//
// Row i has a code cᵢ, and its sign in draw j is the parity of cᵢ & (j | 2³¹). Within a block,
// whose size is a power of two, the high bits give the row one sign and the low bits a bucket. The
// products are then the Walsh-Hadamard transform of the buckets' signed sums.
#pragma once

#include "buffer.h"
#include "call.h"
#include "team.h"

namespace jaxerm {

// Its arrays have two axes. The last two are the results.
struct HadamardCall {
  Array X;      // (n, d)
  Array codes;  // (1, n), of 4 bytes each.
  Array sums;   // (size, d), in the dtype of X.
  // (1, d + 1), in float64: each column's sum of squares, and then the largest of any row.
  Array squares;
  Index first;  // The number of the block's first draw.
  Index parts;  // How many threads divide the rows. Each has buckets of its own.
};

// A Pack is a vector register of entries.
template <class Entry, class Pack>
class HadamardPass {
 public:
  explicit HadamardPass(const HadamardCall& call)
      : call_(call),
        rows_(call.X.shape[0]),
        features_(call.X.shape[1]),
        size_(call.sums.shape[0]),
        packs_(ceil_divide(features_, kWidth)) {}

  void run() const {
    std::vector<Part> parts(call_.parts);
    Team team(call_.parts);
    team.for_each(call_.parts, [&](Index k) {
      fold(k * rows_ / call_.parts, (k + 1) * rows_ / call_.parts, parts[k]);
    });
    Part& total = parts[0];
    for (Index k = 1; k < call_.parts; ++k) {
      for (Index t = 0; t < size_ * packs_; ++t) total.buckets[t] += parts[k].buckets[t];
      for (Index j = 0; j < features_; ++j) total.squares[j] += parts[k].squares[j];
      total.longest = std::max(total.longest, parts[k].longest);
    }
    transform(total.buckets.span());
    for (Index draw = 0; draw < size_; ++draw) {
      std::memcpy(static_cast<Entry*>(call_.sums.data) + draw * features_,
                  &total.buckets[draw * packs_], features_ * sizeof(Entry));
    }
    auto* squares = static_cast<double*>(call_.squares.data);
    std::copy_n(total.squares.begin(), features_, squares);
    squares[features_] = total.longest;
  }

 private:
  static constexpr Index kWidth = sizeof(Pack) / sizeof(Entry);
  static constexpr Index kRun = 128;  // So many rows' squares are added up in the dtype of X.
  static constexpr Index kAhead = 8;  // In rows.

  struct Part {
    BufferOf<Pack> buckets;
    std::vector<double> squares;
    double longest = 0;
  };

  void fold(Index first, Index end, Part& part) const {
    part.buckets.assign(size_ * packs_, Pack{});
    part.squares.assign(packs_ * kWidth, 0);
    Pack in_tail{};  // 1 for the entries of a row's last pack that are its own.
    for (Index k = 0; k < features_ - (packs_ - 1) * kWidth; ++k) in_tail[k] = 1;
    const auto* codes = static_cast<const std::uint32_t*>(call_.codes.data);
    const auto high = static_cast<std::uint32_t>(call_.first) | std::uint32_t{1} << 31;
    const auto bucket = [&](Index i) { return &part.buckets[(codes[i] & (size_ - 1)) * packs_]; };
    for (BufferOf<Pack> squares; first < end; first += kRun) {
      squares.assign(packs_, Pack{});
      for (Index i = first; i < std::min(first + kRun, end); ++i) {
        const auto sign = static_cast<Entry>(1 - 2 * (std::popcount(codes[i] & high) % 2));
        const Pack* later = bucket(std::min(i + kAhead, end - 1));
        Pack* sums = bucket(i);
        Pack length{};
        for (Index v = 0; v < packs_; ++v) {
          __builtin_prefetch(later + v);
          Pack entries = read(i * features_ + v * kWidth);
          if (v == packs_ - 1) entries = in_tail > 0 ? entries : Pack{};
          sums[v] += sign * entries;
          squares[v] += entries * entries;
          length += entries * entries;
        }
        part.longest = std::max(part.longest, sum_of(length));
      }
      for (Index j = 0; j < packs_ * kWidth; ++j)
        part.squares[j] += squares[j / kWidth][j % kWidth];
    }
  }

  // Reads a pack from this place of X on, and never past its end.
  [[nodiscard]] Pack read(Index place) const {
    const Entry* entries = static_cast<const Entry*>(call_.X.data) + place;
    Pack found{};
    if (place + kWidth <= rows_ * features_) {
      std::memcpy(&found, entries, sizeof found);
      return found;
    }
    return by_entry(entries, rows_ * features_ - place);
  }

  [[gnu::noinline]] static Pack by_entry(const Entry* entries, Index count) {
    Pack found{};
    for (Index k = 0; k < count; ++k) found[k] = entries[k];
    return found;
  }

  static double sum_of(Lanes a) { return sum_in_pairs(a); }
  static double sum_of(Floats a) { return sum_in_pairs(halves(a)[0] + halves(a)[1]); }

  void transform(std::span<Pack> buckets) const {
    for (size_t half = packs_; half < buckets.size(); half *= 2) {
      for (size_t start = 0; start < buckets.size(); start += 2 * half) {
        for (size_t t = start; t < start + half; ++t) {
          buckets[t + half] =
              std::exchange(buckets[t], buckets[t] + buckets[t + half]) - buckets[t + half];
        }
      }
    }
  }

  const HadamardCall& call_;
  Index rows_, features_, size_, packs_;
};

inline void run(const HadamardCall& call) {
  constexpr Index kLongestSide = Index{1} << 31;
  const auto has = [](const Array& array, Index rows, Index columns, Index is_double) {
    return array.rank == 2 && array.shape[0] == rows && array.shape[1] == columns &&
           array.is_double == is_double && 1 <= std::min(rows, columns) &&
           std::max(rows, columns) <= kLongestSide;
  };
  const Index rows = call.X.shape[0];
  const Index features = call.X.shape[1];
  const Index size = call.sums.shape[0];
  Call::require(has(call.X, rows, features, call.X.is_double) && has(call.codes, 1, rows, 0) &&
                has(call.sums, size, features, call.X.is_double) &&
                has(call.squares, 1, features + 1, 1));
  Call::require(std::has_single_bit<size_t>(size) && 1 <= call.parts && call.parts <= 1024);
  if (call.X.is_double != 0) return HadamardPass<double, Lanes>(call).run();
  HadamardPass<float, Floats>(call).run();
}

}  // namespace jaxerm
