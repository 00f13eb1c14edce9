// A symmetric matrix G = QTQᵀ that all lanes share, with T tridiagonal and Q a product of
// Householder reflections. Each lane can then solve with G + shift · I, for a shift of its own.
#pragma once

#include "products.h"

namespace jaxerm {

class Tridiagonal {
 public:
  // Each row of G has `width` vectors, whose lanes are its entries.
  void reduce(Vector G, Index size, Index width) {
    reflectors_ = std::move(G);
    size_ = size;
    width_ = width;
    diagonal_.resize(size);
    beside_.assign(size, 0);
    trace_ = 0;
    for (Index i = size; i-- > 0;) {
      const Span v = Span(reflectors_).subspan(i * width, ceil_divide(i, kLanes));
      double* entries = scalars(Span(reflectors_).subspan(i * width));
      trace_ += diagonal_[i] = entries[i];
      std::fill(entries + i, entries + width * kLanes, 0);
      const double length = std::sqrt(sum_of_lanes(dot(v, v)));
      if (!(length > 0)) continue;
      beside_[i] = -std::copysign(length, entries[i - 1]);
      entries[i - 1] -= beside_[i];
      const double inverse = 1 / std::sqrt(length * std::abs(entries[i - 1]));
      for (Lanes& entry : v) entry *= inverse;
      reflect_matrix(v, i);
    }
    overlaps_.resize(size * kBlock);
    for (Index i = 0; i < size; ++i) {
      for (Index j = i / kBlock * kBlock; j < std::min(i / kBlock * kBlock + kBlock, size); ++j) {
        const auto row = [&](Index a) {
          return ConstSpan(reflectors_).subspan(a * width, ceil_divide(std::min(i, j), kLanes));
        };
        overlaps_[i * kBlock + j % kBlock] = sum_of_lanes(dot(row(i), row(j)));
      }
    }
  }

  // Solves for each column of x, whose entries are consecutive, with its entry of `shifts`.
  void solve(Matrix<Lanes> x, ConstSpan shifts) const {
    const Index blocks = ceil_divide(size_, kBlock);
    for (Index b = blocks; b-- > 0;) reflect(x, std::ssize(shifts), b * kBlock, true);
    for (Index k = 0; k < std::ssize(shifts); ++k)
      solve_tridiagonal({&x(0, k), static_cast<size_t>(size_)}, shifts[k]);
    for (Index b = 0; b < blocks; ++b) reflect(x, std::ssize(shifts), b * kBlock, false);
  }

 private:
  static constexpr Index kBlock = 16;  // Of reflections that are applied together.

  void solve_tridiagonal(Span x, Lanes shift) const {
    shift = max(shift, broadcast(16 * kEpsilon * trace_));
    Vector inverses(size_);
    for (Index i = 0; i < size_; ++i) {
      const Lanes multiple = i > 0 ? beside_[i] * inverses[i - 1] : kZero;
      inverses[i] = 1 / max(diagonal_[i] + shift - multiple * beside_[i], shift);
      if (i > 0) x[i] -= multiple * x[i - 1];
    }
    for (Index i = size_; i-- > 0;) {
      x[i] = (x[i] - (i + 1 < size_ ? beside_[i + 1] * x[i + 1] : kZero)) * inverses[i];
    }
  }

  // Multiplies the leading block on both sides by I - vvᵀ.
  void reflect_matrix(ConstSpan v, Index size) {
    Vector p(v.size());
    add_product(Matrix<const double>{scalars(v), 0, 1}, by_rows(ConstSpan(reflectors_), width_),
                by_rows(Span(p), 0), {1, size, std::ssize(v)});
    std::fill(scalars(Span(p)) + size, scalars(Span(p)) + p.size() * kLanes, 0);
    add_multiple(broadcast(-sum_of_lanes(dot(p, v)) / 2), v, p);
    for (Index i = 0; i < size; ++i) {
      const double own_v = scalars(v)[i];
      const double own_p = scalars(Span(p))[i];
      Lanes* row = &reflectors_[i * width_];
      for (size_t j = 0; j < v.size(); ++j) row[j] = row[j] - own_v * p[j] - own_p * v[j];
    }
  }

  // Applies a block of reflections to the columns of x, as two matrix products.
  void reflect(Matrix<Lanes> x, Index columns, Index first, bool last_first) const {
    const Index count = std::min(kBlock, size_ - first);
    const Index length = first + count - 1;
    const Matrix<const double> V{scalars(ConstSpan(reflectors_).subspan(first * width_)),
                                 width_ * kLanes, 1};
    Vector shares(count * columns);
    const Matrix<Lanes> y = by_rows(Span(shares), columns);
    add_product(V, x.as_const(), y, {count, length, columns});
    const auto place = [&](Index turn) { return last_first ? count - 1 - turn : turn; };
    for (Index turn = 0; turn < count; ++turn) {
      const Index a = place(turn);
      for (Index k = 0; k < columns; ++k) {
        Lanes share = y(a, k);
        for (Index before = 0; before < turn; ++before) {
          share += overlaps_[(first + a) * kBlock + place(before)] * y(place(before), k);
        }
        y(a, k) = -share;
      }
    }
    add_product(V.transposed(), y.as_const(), x, {length, count, columns});
  }

  Vector reflectors_;  // Row i holds the v of the reflection I - vvᵀ that cleared it.
  Index size_ = 0, width_ = 0;
  std::vector<double> overlaps_;  // The products of each v with the others in its block.
  std::vector<double> diagonal_;
  std::vector<double> beside_;  // Entry i is T(i, i - 1).
  double trace_ = 0;
};

}  // namespace jaxerm
