// A factor R with RᵀR = M, which is updated as M gains and loses rows, in O(size²) for each.
#pragma once

#include "numbers.h"

namespace jaxerm::wide {

class Cholesky {
 public:
  [[nodiscard]] Index size() const { return std::ssize(pivots_); }

  // Gives M a last column, of which `column` has the entries above the diagonal. The new pivot is
  // kept above the root of `least`.
  void append(Numbers column, double diagonal, double least) {
    const Numbers found = half_solve(std::move(column));
    const Index last = size();
    rows_.emplace_back();
    for (Index a = 0; a <= last; ++a) {
      rows_[a].grow(last + 1);
      if (a < last) rows_[a][last] = found[a];
    }
    const double pivot = diagonal - found.dot(found);
    pivots_.push_back(std::sqrt(pivot > least ? pivot : least));
  }

  // Takes row and column q out of M. Givens rotations fold row q of R into the later ones.
  void remove(Index q) {
    Numbers rest = std::move(rows_[q]);
    const Index vectors = ceil_divide(size(), kLanes);
    for (Index a = q + 1; a < size(); ++a) {
      const double entry = std::exchange(rest[a], 0);
      const double length = std::sqrt(pivots_[a] * pivots_[a] + entry * entry);
      const double cosine = std::exchange(pivots_[a], length) / length;
      const double sine = entry / length;
      const Span row = rows_[a].lanes();
      const Span other = rest.lanes();
      for (Index v = (a + 1) / kLanes; v < vectors; ++v) {
        other[v] =
            cosine * other[v] - sine * std::exchange(row[v], cosine * row[v] + sine * other[v]);
      }
    }
    rows_.erase(rows_.begin() + q);
    pivots_.erase(pivots_.begin() + q);
    for (Index a = 0; a < size(); ++a) {
      double* row = rows_[a].data();
      std::copy(row + std::max(a, q) + 1, row + size() + 1, row + std::max(a, q));
      row[size()] = 0;
    }
  }

  // Multiplies by the inverse of M.
  [[nodiscard]] Numbers solve(Numbers v) const {
    const Numbers half = half_solve(std::move(v));
    Numbers x(size());
    const Index vectors = ceil_divide(size(), kLanes);
    for (Index a = size(); a-- > 0;) {
      const ConstSpan row = rows_[a].lanes();
      const Index next = a / kLanes + 1;
      double rest =
          half[a] - sum_in_pairs(dot(row.subspan(next, vectors - next), x.lanes().subspan(next)));
      for (Index b = next * kLanes - 1; b > a; --b) rest -= rows_[a][b] * x[b];
      x[a] = rest / pivots_[a];
    }
    return x;
  }

 private:
  // Multiplies by the inverse of Rᵀ.
  [[nodiscard]] Numbers half_solve(Numbers v) const {
    Numbers y(size());
    const Index vectors = ceil_divide(size(), kLanes);
    for (Index a = 0; a < size(); ++a) {
      y[a] = v[a] * (1 / pivots_[a]);
      const Index next = (a + 1) / kLanes;
      add_multiple(broadcast(-y[a]), rows_[a].lanes().subspan(next, vectors - next),
                   v.lanes().subspan(next));
    }
    return y;
  }

  std::vector<Numbers> rows_;   // Of R, with zeros up to and on the diagonal.
  std::vector<double> pivots_;  // The diagonal.
};

}  // namespace jaxerm::wide
