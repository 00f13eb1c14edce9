// Products with a dense block of rows, where each lane is a member.
//
// In double precision an entry of A is a vector, or a scalar that the lanes share. In single
// precision it holds two adjacent columns, and a last odd column is paired with zeros.
#pragma once

#include "storage.h"

namespace jaxerm {

// A Gram matrix is made in bands of this many vectors.
constexpr Index kGramBand = kRegisters >= 32 ? 4 : 3;

template <class Entry>
void visit_dense(Matrix<const Entry> A, Index columns, const Block& block, const Products& products,
                 const Body& body) {
  if (!products.x.empty()) {
    add_product(A, by_rows(products.x, columns).transposed(),
                by_rows(block.scores, block.size).transposed(),
                {block.size, columns, block.outputs()});
  }
  body(block);
  if (products.gradient.empty()) return;
  add_product(A.transposed(), by_rows(ConstSpan(block.scores), block.size).transposed(),
              by_rows(products.gradient, columns).transposed(),
              {columns, block.size, block.outputs()});
}

// Adds each lane's two sums to adjacent entries of a vector of this length.
inline void add_pairs(Matrix<Floats> pairs, Index first, Span to) {
  for (Index j = first; j < std::ssize(to); j += 2) {
    const auto [even, odd] = unpaired(pairs(j / 2, 0));
    to[j] += even;
    if (j + 1 < std::ssize(to)) to[j + 1] += odd;
  }
}

template <class Entry>
void visit_pairs(Matrix<const Entry> A, Index columns, const Block& block, const Products& products,
                 const Body& body, Room& room) {
  const Index pairs = ceil_divide(columns, 2);
  const Index outputs = block.outputs();
  if (!products.x.empty()) {
    if (room.x.span().empty()) {
      room.x.resize(outputs * pairs);
      for (Index t = 0; t < outputs * pairs; ++t) {
        const ConstSpan x = products.x.subspan(t / pairs * columns, columns).subspan(t % pairs * 2);
        room.x[t] = paired(x[0], x.size() > 1 ? x[1] : kZero);
      }
    }
    room.scores.assign(outputs * block.size, Floats{});
    add_product(A, Matrix<const Floats>{&room.x[0], 1, pairs},
                Matrix<Floats>{&room.scores[0], 1, block.size}, {block.size, pairs, outputs});
    for (Index t = 0; t < outputs * block.size; ++t) {
      const auto [even, odd] = unpaired(room.scores[t]);
      block.scores[t] = even + odd;
    }
  }
  body(block);
  if (products.gradient.empty()) return;
  room.scores.resize(outputs * block.size);
  for (Index t = 0; t < outputs * block.size; ++t) room.scores[t] = twice(block.scores[t]);
  if (room.gradient.span().empty()) room.gradient.assign(outputs * pairs, Floats{});
  const Matrix<Floats> sums{&room.gradient[0], 1, pairs};
  add_product(A.transposed(), Matrix<const Floats>{&room.scores[0], 1, block.size}, sums,
              {pairs, block.size, outputs});
  if (++room.blocks < kMostSingleBlocks && block.first + block.size < products.end) return;
  for (Index k = 0; k < outputs; ++k) {
    add_pairs(sums.from(0, k), 0, products.gradient.subspan(k * columns, columns));
  }
  room.gradient.resize(room.blocks = 0);
}

template <class Entry>
void add_dense_gram(Matrix<const Entry> A, Index columns, ConstSpan weights, Span gram) {
  std::array<Lanes, kGramBand * kMostBlockRows> scaled;
  for (Index j = 0; j < columns; j += kGramBand) {
    const Index band = std::min(kGramBand, columns - j);
    for (Index r = 0; r < std::ssize(weights); ++r) {
#pragma GCC unroll 4
      for (Index c = 0; c < kGramBand; ++c) {
        scaled[r * kGramBand + c] = A(r, j + std::min(c, band - 1)) * weights[r];
      }
    }
    add_product(A.from(0, j).transposed(), by_rows(ConstSpan(scaled), kGramBand),
                by_rows(gram, columns).from(j, j).transposed(),
                {columns - j, std::ssize(weights), band});
  }
}

// A Gram matrix in single precision, to which blocks are added.
class PairedGram {
 public:
  explicit PairedGram(Index columns) : columns_(columns), pairs_(ceil_divide(columns, 2)) {
    sums_.assign(2 * pairs_ * pairs_, Floats{});
  }

  template <class Entry>
  void add(Matrix<const Entry> A, ConstSpan weights) {
    constexpr Index kBand = kGramBand / 2;  // In pairs.
    const Index count = std::ssize(weights);
    std::array<Floats, kMostBlockRows> factors;
    std::array<Floats, 2 * kBand * kMostBlockRows> scaled;
    for (Index r = 0; r < count; ++r) factors[r] = twice(weights[r]);
    for (Index j = 0; j < pairs_; j += kBand) {
      const Index band = std::min(kBand, pairs_ - j);
      for (Index r = 0; r < count; ++r) {
#pragma GCC unroll 2
        for (Index c = 0; c < kBand; ++c) {
          const Floats both = A(r, j + std::min(c, band - 1)) * factors[r];
          scaled[2 * (r * kBand + c)] = twice<0>(both);
          scaled[2 * (r * kBand + c) + 1] = twice<1>(both);
        }
      }
      add_product(A.from(0, j).transposed(), Matrix<const Floats>{scaled.data(), 2 * kBand, 1},
                  sums().from(j, 2 * j), {pairs_ - j, count, 2 * band});
    }
  }

  void add_to(Span gram) {
    for (Index j = 0; j < columns_; ++j) {
      add_pairs(sums().from(0, j), j / 2 * 2, gram.subspan(j * columns_, columns_));
    }
  }

 private:
  Matrix<Floats> sums() { return {&sums_[0], 1, pairs_}; }

  Index columns_, pairs_;
  SingleBuffer sums_;
};

}  // namespace jaxerm
