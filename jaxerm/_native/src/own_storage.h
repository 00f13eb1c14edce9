// Small designs, one for each member, copied side by side into the lanes.
#pragma once

#include "dense_block.h"

namespace jaxerm {

class OwnStorage final : public Storage {
 public:
  explicit OwnStorage(const Dimensions& dimensions)
      : Storage(dimensions),
        entries_(size_.real_rows * size_.columns),
        pairs_(size_.real_rows * size_.pairs()) {}

  // Returns the sum of the squares in each column of A.
  Vector load(const Tables& X, ConstSpan centre) {
    X.each[0].is_double ? interleave<double>(X) : interleave<float>(X);
    Vector squares(size_.columns);
    for (Index i = 0; i < size_.real_rows; ++i) {
      Lanes* row = &entries_[i * size_.columns];
      if (size_.columns > size_.features) row[size_.features] = kOne;
      for (Index j = 0; j < size_.columns; ++j) {
        row[j] -= centre[j];
        squares[j] += row[j] * row[j];
      }
      for (Index j = 0; j < size_.columns; j += 2) {
        pairs_[i * size_.pairs() + j / 2] =
            paired(row[j], j + 1 < size_.columns ? row[j + 1] : kZero);
      }
    }
    return squares;
  }

  void visit(const Block& block, const Products& products, const Body& body,
             Room& room) const override {
    if (products.precision == Precision::kSingle) {
      return visit_pairs(pairs().from(block.first, 0), size_.columns, block, products, body, room);
    }
    ConstSpan rows =
        entries_.span().subspan(block.first * size_.columns, block.size * size_.columns);
    if (products.absolute) {
      room.rows.resize(std::ssize(rows));
      std::ranges::transform(rows, room.rows.span().begin(), [](Lanes a) { return abs(a); });
      rows = room.rows.span();
    }
    visit_dense(by_rows(rows, size_.columns), size_.columns, block, products, body);
  }

  void add_gram(Index first, Index end, ConstSpan weights, Span gram,
                Precision precision) const override {
    const auto for_blocks = [&](Index width, auto add) {
      const Index depth = std::clamp(kCachedVectors / width, Index{16}, kMostBlockRows);
      for (; first < end; first += depth) add(weights.subspan(first, std::min(depth, end - first)));
    };
    if (precision == Precision::kSingle) {
      PairedGram sums(size_.columns);
      for_blocks(size_.pairs(), [&](ConstSpan own) { sums.add(pairs().from(first, 0), own); });
      return sums.add_to(gram);
    }
    const Factors A = by_rows(entries_.span(), size_.columns);
    for_blocks(size_.columns,
               [&](ConstSpan own) { add_dense_gram(A.from(first, 0), size_.columns, own, gram); });
  }

  void add_pooled_gram(Index, Index, const double*, Span, Precision) const override {
    throw std::logic_error("Members with designs of their own share no Gram matrix.");
  }

  [[nodiscard]] RowCosts costs() const override {
    const auto columns = static_cast<double>(size_.columns);
    return {columns, 2 * columns, columns * (columns + 2 * kGramBand) / 2, kInfinity};
  }

 private:
  static constexpr Index kCachedVectors = (26 << 10) / sizeof(Lanes);

  [[nodiscard]] Matrix<const Floats> pairs() const { return {&pairs_[0], size_.pairs(), 1}; }

  template <class Entry>
  void interleave(const Tables& X) {
    const Index entries = size_.real_rows * size_.features;
    const Index gap = size_.columns - size_.features;
    Lanes* next = &entries_[0];
    Index left = size_.features;  // In this row.
    const auto put = [&](Lanes entry) {
      *next++ = entry;
      next += --left == 0 ? gap : 0;
      left = left == 0 ? size_.features : left;
    };
    Index start = 0;
    for (; start + kLanes <= entries; start += kLanes) {
      Square square;
#pragma GCC unroll 8
      for (Index lane = 0; lane < kLanes; ++lane) {
        const Entry* own = X.each[lane].entries<Entry>();
        __builtin_prefetch(own + std::min(start + 192, entries - 1));
        square[lane] = jaxerm::load(own + start);
      }
      square = transposed(square);
#pragma GCC unroll 8
      for (Index k = 0; k < kLanes; ++k) put(square[k]);
    }
    for (; start < entries; ++start) {
      put(by_lane([&](Index lane) { return X.each[lane].entries<Entry>()[start]; }));
    }
  }

  Buffer entries_;
  SingleBuffer pairs_;
};

}  // namespace jaxerm
