// The directions in x that some rows do not see: combinations of columns that cancel to rounding.
#pragma once

#include "factor.h"

namespace jaxerm {

class NullSpace {
 public:
  // `counted` is positive for the rows to look at, by (output, row), and `columns` marks the
  // entries of x that may move. There may be one output, or all. `unit` is the precision of X's
  // entries.
  NullSpace(const Problem& problem, ConstSpan counted, const Masks& columns, Lanes unit)
      : size_(std::ssize(columns)), is_dependent_(columns) {
    const Design& design = problem.design();
    const Vector weights = equilibrated(problem, counted, columns);
    Hessian H(problem, size_ / design.columns());
    H.form(weights);
    Vector diagonal(size_);
    Vector noise(size_);  // Rounding changes each column of X by so much.
    for (Index t = 0; t < size_; ++t) {
      const Index j = t % design.columns();
      const Index last = t - j + design.columns() - 1;
      diagonal[t] = columns[t] ? kZero : kInfinite;
      noise[t] = max(2 * unit, broadcast(design.sum_error())) *
                 sqrt(H(t, t) + design.centre()[j] * design.centre()[j] * H(last, last));
    }
    Factor factor;
    factor.factorize(H, diagonal, {}, kClearPivot);
    const Vector roots = factor.inverse_roots(size_);
    Mask is_unclear = ~(dot(noise, roots) < 0.5);
    Lanes condition = kZero;
    for (Index t = 0; t < size_; ++t) {
      is_unclear |= columns[t] & (roots[t] == 0) & (H(t, t) != 0);
      condition += roots[t] * sqrt(H(t, t));
    }
    if (any(is_unclear | (condition * condition * kClearPivot > 1))) {
      H.form_root(weights);
      eliminate(*H.root(), noise);
      return;
    }
    for (Index t = 0; t < size_; ++t) {  // Only columns of zeros are dependent.
      is_dependent_[t] &= roots[t] == 0;
      if (any(is_dependent_[t])) basis_.emplace_back(size_)[t] = indicator(is_dependent_[t]);
    }
  }

  // Marks entries of x that the others can stand in for.
  [[nodiscard]] const Masks& is_dependent() const { return is_dependent_; }

  // Equilibration can hide the ordinary entries of a row that has a huge one. So this empties the
  // basis, and marks the lanes, wherever it does not cancel in the rows as they are.
  Mask drop_unconfirmed(const Problem& problem, ConstSpan counted) {
    const Design& design = problem.design();
    const Index outputs = size_ / design.columns();
    const double root = std::sqrt(static_cast<double>(design.call().rows()));
    Mask fails = kNone;
    for (const Vector& v : basis_) {
      const Lanes squares =
          design.pass({.x = v, .outputs = outputs, .sums = 1}, [&](const Block& block) {
            for (Index r = 0; r < block.size; ++r) {
              Lanes total = kZero;
              Lanes common = kZero;  // To the softmax's classes that count.
              for (Index k = 0; k < outputs; ++k) {
                const Mask counts = counted[problem.place(k, block.first + r)] > 0;
                const Lanes score = block.of_output(k)[r];
                if (outputs > 1 && problem.loss().is_softmax())
                  common = counts & (total == 0) ? score : common;
                total += indicator(counts);
                block.sums[0] += counts ? (score - common) * (score - common) : kZero;
              }
            }
          })[0];
      Lanes size = design.score_norm(v);
      for (Index t = 0; t < size_; ++t)
        size += root * abs(design.centre()[t % design.columns()] * v[t]);
      fails |= sqrt(squares) > kLargestRemainder * size;
    }
    for (Mask& each : is_dependent_) each &= ~fails;
    for (Vector& v : basis_) assign(fails, Vector(size_), v);
    return fails;
  }

  // Makes the basis orthonormal in the norm Σ metricⱼ xⱼ², which `part_of` then uses.
  void set_metric(const Vector& metric) {
    metric_ = metric;
    for (Index a = 0; a < std::ssize(basis_); ++a) {
      Vector& v = basis_[a];
      for (Index round = 0; round < 2; ++round) add_multiple(-kOne, part_of(v, a), v);
      const Lanes inverse = ratio(kOne, sqrt(product(v, v)));
      for (Lanes& entry : v) entry *= inverse;
    }
  }

  // Projects on the null space.
  [[nodiscard]] Vector part_of(ConstSpan x) const { return part_of(x, std::ssize(basis_)); }

 private:
  // Cholesky's factor resolves such a pivot, relative to its diagonal entry, to several digits.
  static constexpr double kClearPivot = 0x1p-32;
  static constexpr double kLargestRemainder = 0x1p-16;  // Of the terms that are to cancel.

  // Returns weights that give all rows one size, so that no huge entry hides the others.
  static Vector equilibrated(const Problem& problem, ConstSpan counted, const Masks& columns) {
    const Design& design = problem.design();
    const Vector sizes = design.typical_sizes();
    Vector units(design.columns());
    for (Index t = 0; t < std::ssize(columns); ++t) {
      const Index j = t % design.columns();
      units[j] = columns[t] ? 1 / sizes[j] : units[j];
    }
    Vector weights(counted.size());
    design.pass({.x = units, .absolute = true}, [&](const Block& block) {
      for (Index r = 0; r < block.size; ++r) {
        const Lanes weight = ratio(kOne, block.scores[r] * block.scores[r]);
        for (Index t = block.first + r; t < std::ssize(counted); t += design.rows()) {
          weights[t] = counted[t] > 0 ? weight : kZero;
        }
      }
    });
    return weights;
  }

  // The Gram-Schmidt process on the columns of R. It always takes next the one whose remainder
  // stands out most from the noise, and ends when none does.
  void eliminate(const Triangle& R, ConstSpan noise) {
    // Each holds a column's remainder, and then the combination of columns that gives it.
    std::vector<Vector> columns(size_, Vector(2 * size_));
    const auto remainder = [&](const Vector& column) { return ConstSpan(column).first(size_); };
    for (Index t = 0; t < size_; ++t) {
      for (Index j = 0; j <= t; ++j) columns[t][j] = R(j, t);
      columns[t][size_ + t] = kOne;
    }
    while (true) {
      Lanes best = kOne;
      Lanes chosen = -kOne;
      for (Index t = 0; t < size_; ++t) {
        if (!any(is_dependent_[t])) continue;
        Lanes floor = kZero;
        for (Index j = 0; j < size_; ++j) {
          const Lanes share = columns[t][size_ + j] != 0 ? columns[t][size_ + j] * noise[j] : kZero;
          floor += share * share;
        }
        const Lanes clearance = dot(remainder(columns[t]), remainder(columns[t])) / floor;
        const Mask is_better = is_dependent_[t] & (clearance > best);
        best = is_better ? clearance : best;
        chosen = is_better ? broadcast(static_cast<double>(t)) : chosen;
      }
      if (!any(chosen >= 0)) break;
      Vector pivot(2 * size_);
      for (Index t = 0; t < size_; ++t) {
        const Mask is_chosen = chosen == static_cast<double>(t);
        if (any(is_chosen)) assign(is_chosen, columns[t], pivot);
        is_dependent_[t] &= ~is_chosen;
      }
      const Lanes inverse = ratio(kOne, dot(remainder(pivot), remainder(pivot)));
      for (Index t = 0; t < size_; ++t) {
        if (!any(is_dependent_[t])) continue;
        add_multiple(-inverse * dot(remainder(pivot), remainder(columns[t])), pivot, columns[t]);
      }
    }
    for (Index t = 0; t < size_; ++t) {
      if (!any(is_dependent_[t])) continue;
      assign(is_dependent_[t], ConstSpan(columns[t]).last(size_), basis_.emplace_back(size_));
    }
  }

  [[nodiscard]] Lanes product(ConstSpan a, ConstSpan b) const {
    Lanes total = kZero;
    for (Index t = 0; t < size_; ++t) total += metric_[t] * a[t] * b[t];
    return total;
  }

  [[nodiscard]] Vector part_of(ConstSpan x, Index count) const {
    Vector part(size_);
    for (Index a = 0; a < count; ++a) add_multiple(product(basis_[a], x), basis_[a], part);
    return part;
  }

  Index size_;
  Masks is_dependent_;
  std::vector<Vector> basis_;  // A vector may be zero in some lanes.
  Vector metric_;
};

}  // namespace jaxerm
