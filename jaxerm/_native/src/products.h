// The one matrix product, of which every pass over X and every factorisation is made.
#pragma once

#include "lanes.h"

namespace jaxerm {

// A view whose entries are vectors, or scalars that all lanes share.
template <class Entry>
struct Matrix {
  Entry* data;
  Index row_stride, column_stride;

  Entry& operator()(Index i, Index j) const { return data[i * row_stride + j * column_stride]; }
  [[nodiscard]] Matrix from(Index i, Index j) const {
    return {&(*this)(i, j), row_stride, column_stride};
  }
  [[nodiscard]] Matrix transposed() const { return {data, column_stride, row_stride}; }
  [[nodiscard]] Matrix<const Entry> as_const() const { return {data, row_stride, column_stride}; }
};

using Factors = Matrix<const Lanes>;

inline Matrix<Lanes> by_rows(Span entries, Index width) { return {entries.data(), width, 1}; }
inline Factors by_rows(ConstSpan entries, Index width) { return {entries.data(), width, 1}; }

// A has rows × depth entries, and B has depth × columns.
struct Shape {
  Index rows, depth, columns;
};

// Takes kRows rows, in tiles of kColumns columns whose sums stay in registers.
template <Index kRows, Index kColumns, class Entry, class Sum>
[[gnu::noinline]] void add_tiles(Matrix<const Entry> A, Matrix<const Sum> B, Matrix<Sum> C,
                                 Shape shape) {
  Index j = 0;
  for (; j + kColumns <= shape.columns; j += kColumns) {
    for (Index i = 0; i < shape.rows; i += kRows) {
      std::array<Sum, kRows * kColumns> sums{};
      const Matrix<const Entry> left = A.from(i, 0);
      const Matrix<const Sum> right = B.from(0, j);
      for (Index k = 0; k < shape.depth; ++k) {
#pragma GCC unroll 24
        for (Index t = 0; t < kRows * kColumns; ++t) {
          sums[t] += left(t % kRows, k) * right(k, t / kRows);
        }
      }
#pragma GCC unroll 24
      for (Index t = 0; t < kRows * kColumns; ++t) C(i + t % kRows, j + t / kRows) += sums[t];
    }
  }
  if constexpr (kColumns > 1) {
    if (j == shape.columns) return;
    add_tiles<kRows, kColumns - 1>(A, B.from(0, j), C.from(0, j),
                                   {shape.rows, shape.depth, shape.columns - j});
  }
}

// Adds AB to C.
template <class Entry, class Sum>
void add_product(Matrix<const Entry> A, Matrix<const Sum> B, Matrix<Sum> C, Shape shape) {
  Index done = 0;
  const auto take = [&](Index multiple, auto tiles) {
    const Index rows = (shape.rows - done) / multiple * multiple;
    if (rows > 0) tiles(A.from(done, 0), B, C.from(done, 0), {rows, shape.depth, shape.columns});
    done += rows;
  };
  if (shape.depth == 0) return;
  if (shape.columns == 1) take(8, add_tiles<8, 1, Entry, Sum>);
  take(4, add_tiles<4, kRegisters * 3 / 16, Entry, Sum>);
  take(2, add_tiles<2, 4, Entry, Sum>);
  take(1, add_tiles<1, 8, Entry, Sum>);
}

}  // namespace jaxerm
