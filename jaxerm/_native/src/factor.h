// A triangular factor of M = H + diag(diagonal) + Σ vvᵀ, for one matrix in each lane.
//
// An infinite entry of the diagonal drops that coordinate: it is zero in every solution.
#pragma once

#include "hessian.h"

namespace jaxerm {

class Factor {
 public:
  // A pivot below this share of its diagonal entry is rounding.
  static double lost_pivot(const Hessian& H) {
    return H.root() != nullptr ? 0x1p-90 : (H.is_single() ? 0x1p-24 : 0x1p-48);
  }

  // Sets the order of the pivots. Of dependent coordinates, the last is the one that is dropped.
  void set_order(std::vector<Index> order) { order_ = std::move(order); }

  // It is Cholesky's, or comes from QR if H has a root. A coordinate is also dropped if its pivot
  // is at most `least_pivot` of its entry in M.
  void factorize(const Hessian& H, ConstSpan diagonal, const std::vector<Vector>& terms = {},
                 double least_pivot = 0) {
    kept_.clear();
    for (Index a = 0; a < H.size(); ++a) {
      const Index j = order_.empty() ? a : order_[a];
      if (any(diagonal[j] < kInfinity)) kept_.push_back(j);
    }
    const Index size = std::ssize(kept_);
    R_.clear(size);
    floors_.resize(size);
    inverses_.resize(size);
    for (Index a = 0; a < size; ++a) {
      Lanes whole = H(kept_[a], kept_[a]) + diagonal[kept_[a]];
      for (const Vector& v : terms) whole += v[kept_[a]] * v[kept_[a]];
      floors_[a] = whole < kInfinity ? least_pivot * whole : kInfinite;
    }
    if (size == 0) return;
    H.root() != nullptr ? by_reflections(*H.root(), diagonal, terms) : cholesky(H, diagonal, terms);
  }

  // Whether the pivots stand clear of the errors that single precision leaves in H.
  [[nodiscard]] bool suits_single(const Hessian& H) const {
    constexpr double kLeastPivot = 0x1p-13;
    Mask is_lost = kNone;
    for (Index a = 0; a < R_.size(); ++a) {
      const Lanes share = H(kept_[a], kept_[a]) * inverses_[a] * inverses_[a];
      is_lost |= (floors_[a] != kInfinity) & ~((inverses_[a] > 0) & (share * kLeastPivot < 1));
    }
    return !any(is_lost);
  }

  // Drops the marked coordinates from the factor, in O(size²) for each.
  void drop(const Masks& marked) {
    for (Mask found = kAll; any(found);) {
      found = kNone;
      Vector rest(
          R_.size());  // The row of a dropped coordinate, which rotates into the later ones.
      for (Index a = 0; a < R_.size(); ++a) {
        const Mask leaves = marked[kept_[a]] & (inverses_[a] > 0) & ~found;
        found |= leaves;
        if (!any(found)) continue;
        const Span row = R_.row(a);
        const Lanes tangent = rest[a] * inverses_[a];
        const Lanes cosine = leaves ? kZero : 1 / sqrt(1 + tangent * tangent);
        const Lanes sine = leaves ? kOne : tangent * cosine;
        inverses_[a] *= cosine;
        for (Index b = a + 1; b < R_.size(); ++b) {
          rest[b] =
              cosine * rest[b] - sine * std::exchange(row[b], cosine * row[b] + sine * rest[b]);
        }
      }
    }
  }

  // Multiplies by the inverse of M, in place.
  void solve(Span x) const {
    Vector y = half_solve(x);
    std::ranges::fill(x, kZero);
    for (Index a = R_.size(); a-- > 0;) {
      const Lanes rest = dot(R_.row(a).subspan(a + 1), ConstSpan(y).subspan(a + 1));
      x[kept_[a]] = y[a] = inverses_[a] > 0 ? (y[a] - rest) * inverses_[a] : kZero;
    }
  }

  // Returns the root of xᵀM⁻¹x.
  [[nodiscard]] Lanes inverse_norm(ConstSpan x) const {
    const Vector y = half_solve(x);
    return sqrt(dot(y, y));
  }

  // Returns the roots of the diagonal of M⁻¹, which are zero for dropped coordinates.
  [[nodiscard]] Vector inverse_roots(Index size) const {
    Vector roots(size);
    for (Index a = 0; a < R_.size(); ++a) {
      Vector y(R_.size());
      y[a] = kOne;
      substitute(y, a);
      roots[kept_[a]] = sqrt(dot(y, y));
    }
    return roots;
  }

 private:
  [[nodiscard]] Vector half_solve(ConstSpan x) const {
    Vector y(R_.size());
    for (Index a = 0; a < R_.size(); ++a) y[a] = x[kept_[a]];
    substitute(y, 0);
    return y;
  }

  // Multiplies by the inverse of Rᵀ a vector whose entries before `first` are zero.
  void substitute(Span y, Index first) const {
    for (Index a = first; a < R_.size(); ++a) {
      y[a] = inverses_[a] > 0 ? y[a] * inverses_[a] : kZero;
      add_multiple(-y[a], R_.row(a).subspan(a + 1), y.subspan(a + 1));
    }
  }

  void cholesky(const Hessian& H, ConstSpan diagonal, const std::vector<Vector>& terms) {
    constexpr Index kBand = 4;
    const Index size = R_.size();
    for (Index first = 0; first < size; first += kBand) {
      const Index band = std::min(kBand, size - first);
      const Factors earlier = R_.entries().from(0, first);
      add_product(earlier.transposed(), earlier, by_rows(R_.row(first).subspan(first), size),
                  {band, first, size - first});
      for (Index a = first; a < first + band; ++a) {
        const Span row = R_.row(a);
        const ConstSpan given = H.row(kept_[a]);
        for (Index b = a; b < size; ++b) row[b] = given[kept_[b]] - row[b];
        for (const Vector& v : terms) {
          if (!any(v[kept_[a]] != 0)) continue;
          for (Index b = a; b < size; ++b) row[b] += v[kept_[a]] * v[kept_[b]];
        }
        for (Index m = first; m < a; ++m) {
          add_multiple(-R_.row(m)[a], R_.row(m).subspan(a), row.subspan(a));
        }
        const Lanes pivot = row[a] + diagonal[kept_[a]];
        inverses_[a] = pivot > floors_[a] ? 1 / sqrt(pivot) : kZero;
        for (Lanes& entry : row.subspan(a)) entry *= inverses_[a];
      }
    }
  }

  void by_reflections(const Triangle& root, ConstSpan diagonal, const std::vector<Vector>& terms) {
    const Index size = R_.size();
    const auto if_kept = [&](Index a, Lanes entry) {
      return floors_[a] < kInfinity ? entry : kZero;
    };
    for (Index a = 0; a < size; ++a) R_.row(a)[a] = if_kept(a, sqrt(diagonal[kept_[a]]));
    R_.absorb_rows(root.size(), [&](Index j, Index a) { return if_kept(a, root(j, kept_[a])); });
    R_.absorb_rows(std::ssize(terms),
                   [&](Index j, Index a) { return if_kept(a, terms[j][kept_[a]]); });
    for (Index a = 0; a < size; ++a) {
      const Span row = R_.row(a);
      const Mask stays = row[a] * row[a] > floors_[a];
      inverses_[a] = stays ? 1 / row[a] : kZero;
      if (!any(~stays)) continue;
      Vector rest(size);  // The row of a dropped coordinate goes to the later ones.
      for (Index b = a + 1; b < size; ++b) {
        rest[b] = stays ? kZero : row[b];
        row[b] = stays ? row[b] : kZero;
      }
      R_.absorb(rest);
    }
  }

  std::vector<Index> order_;
  std::vector<Index> kept_;  // The coordinates that some lane keeps.
  Triangle R_;               // Of those, with RᵀR = M.
  Vector floors_;            // Of the pivots.
  Vector inverses_;          // Of R's diagonal.
};

}  // namespace jaxerm
