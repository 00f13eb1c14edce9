// The columns of a matrix, or its rows. Entries keep their dtype, and all arithmetic is in float64.
#pragma once

#include <numeric>

#include "../buffer.h"

namespace jaxerm::wide {

// Σ wa and Σ wa² over the entries a of a line.
struct Moments {
  double first, second;
};

template <class Entry>
class DenseLines {
 public:
  DenseLines(Index count, Index length)
      : vectors_(ceil_divide(length, kLanes)),
        entries_(ceil_divide(count * vectors_ * sizeof(Entry), sizeof(double))) {}

  // Sets the kLanes entries of a line that start at `first`.
  void set(Index line, Index first, Lanes values) {
    auto* own = static_cast<Entry*>(static_cast<void*>(entries_.span().data())) + start(line);
    if constexpr (std::is_same_v<Entry, float>) {
      const Floats rounded = joined(values, values);
      std::memcpy(own + first, &rounded, kLanes * sizeof(Entry));
    } else {
      std::memcpy(own + first, &values, sizeof values);
    }
  }

  // The time of a product with a line, in cycles of the processor.
  [[nodiscard]] Index cost(Index /*line*/) const { return vectors_ + 8; }

  [[nodiscard]] double dot(Index line, ConstSpan v) const {
    Lanes even = kZero;
    Lanes odd = kZero;
    Index i = 0;
    for (; i + 1 < vectors_; i += 2) even += at(line, i) * v[i], odd += at(line, i + 1) * v[i + 1];
    if (i < vectors_) even += at(line, i) * v[i];
    return sum_in_pairs(even + odd);
  }

  void add(Index line, double factor, Span v) const {
    const auto* own = entries(line);
    for (Index i = 0, end = vectors_; i < end; ++i) v[i] += factor * load(own + i * kLanes);
  }

  [[nodiscard]] Moments moments(Index line, ConstSpan weights) const {
    Lanes first = kZero;
    Lanes second = kZero;
    for (Index i = 0; i < vectors_; ++i) {
      first += weights[i] * at(line, i);
      second += weights[i] * at(line, i) * at(line, i);
    }
    return {sum_in_pairs(first), sum_in_pairs(second)};
  }

 private:
  [[nodiscard]] Index start(Index line) const { return line * vectors_ * kLanes; }
  [[nodiscard]] const Entry* entries(Index line) const {
    return static_cast<const Entry*>(static_cast<const void*>(entries_.span().data())) +
           start(line);
  }
  [[nodiscard]] Lanes at(Index line, Index i) const { return load(entries(line) + i * kLanes); }

  Index vectors_;
  Buffer entries_;
};

template <class Entry>
class SparseLines {
 public:
  // for_entries(put) must call put(line, place, value) as often for each line as `lengths` says.
  template <class ForEntries>
  SparseLines(const std::vector<Index>& lengths, ForEntries for_entries)
      : starts_(lengths.size() + 1) {
    std::partial_sum(lengths.begin(), lengths.end(), starts_.begin() + 1);
    nonzeros_.resize(starts_.back());
    std::vector<Index> next = starts_;
    for_entries([&](Index line, Index place, double value) {
      nonzeros_[next[line]++] = {static_cast<Entry>(value), static_cast<std::int32_t>(place)};
    });
  }

  [[nodiscard]] Index length(Index line) const { return starts_[line + 1] - starts_[line]; }
  [[nodiscard]] Index cost(Index line) const { return 2 * length(line) + 16; }

  [[nodiscard]] double dot(Index line, ConstSpan v) const {
    const double* numbers = scalars(v);
    const auto term = [&](const Nonzero& a) { return a.value * numbers[a.place]; };
    const std::span<const Nonzero> own = of(line);
    double even = 0;
    double odd = 0;
    size_t t = 0;
    for (; t + 4 <= own.size(); t += 4) {
      even += term(own[t]) + term(own[t + 1]);
      odd += term(own[t + 2]) + term(own[t + 3]);
    }
    for (; t < own.size(); ++t) even += term(own[t]);
    return even + odd;
  }

  void add(Index line, double factor, Span v) const {
    double* numbers = scalars(v);
    const auto sum = [&](const Nonzero& a) { return numbers[a.place] + factor * a.value; };
    const std::span<const Nonzero> own = of(line);
    size_t t = 0;
    for (; t + 4 <= own.size(); t += 4) {  // The places differ, so no load need wait for a store.
      const std::array places{own[t].place, own[t + 1].place, own[t + 2].place, own[t + 3].place};
      const std::array sums{sum(own[t]), sum(own[t + 1]), sum(own[t + 2]), sum(own[t + 3])};
#pragma GCC unroll 4
      for (size_t k = 0; k < 4; ++k) numbers[places[k]] = sums[k];
    }
    for (; t < own.size(); ++t) numbers[own[t].place] = sum(own[t]);
  }

  [[nodiscard]] Moments moments(Index line, ConstSpan weights) const {
    Moments sums{0, 0};
    for (const Nonzero& a : of(line)) {
      const double weighted = scalars(weights)[a.place] * a.value;
      sums.first += weighted;
      sums.second += weighted * a.value;
    }
    return sums;
  }

  // Fetches a line into the cache, and the place where a later one starts. GCC drops a call that
  // only prefetches unless it is inlined first.
  [[gnu::always_inline]] void prefetch(Index line, Index later) const {
    __builtin_prefetch(&starts_[later]);
    const std::span<const Nonzero> own = of(line);
    const size_t ahead = std::min(own.size(), kPrefetchedBytes / sizeof(Nonzero));
    for (size_t t = 0; t < ahead; t += 64 / sizeof(Nonzero)) __builtin_prefetch(&own[t]);
  }

 private:
  static constexpr size_t kPrefetchedBytes = 768;

  struct Nonzero {
    Entry value;
    std::int32_t place;
  };

  [[nodiscard]] std::span<const Nonzero> of(Index line) const {
    return nonzeros_.span().subspan(starts_[line], length(line));
  }

  std::vector<Index> starts_;
  BufferOf<Nonzero> nonzeros_;
};

}  // namespace jaxerm::wide
