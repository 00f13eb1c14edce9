// Newton's system on the entries of x that are free to move, solved by conjugate gradients:
//
//     (AᵀHA + diag(shift) - Σ vvᵀ) step = right,
//
// where H is the loss's Hessian in the scores, and there is one v for each group.
//
// The preconditioner is the diagonal in centred columns, or a Cholesky factor that is updated as
// entries come and go. Each keeps an earlier H. It is formed anew when the iterations since the
// last time have cost as much as forming it would, so that neither part can dwarf the other.
#pragma once

#include "cholesky.h"
#include "objective.h"

namespace jaxerm::wide {

// The regularizer's part of the matrix. Its vectors are in the order of the selection.
struct PenaltyCurvature {
  Numbers metric;  // What stands for the diagonal of AᵀHA in the preconditioner.
  Numbers shift, v;
  Groups groups;  // Those with more than one entry, by their places in the selection.
  // Whether the preconditioned matrix is the identity plus one of lower rank. Each solve then takes
  // few iterations, and those of earlier ones are no reason to factorise.
  bool is_low_rank;
};

struct Direction {
  Numbers step;
  Numbers image;  // A times the step.
};

class NewtonSystem {
 public:
  // The selections will be among the first `entries` entries of x.
  NewtonSystem(const Objective& objective, Index entries)
      : f_(objective), A_(objective.A), columns_(entries), places_(entries, kAbsent) {}

  // Call this when the rows have changed, or the curvatures have jumped.
  void forget() {
    has_weights_ = false;
    drop_factor();
  }

  [[nodiscard]] bool has_factor() const { return factor_.size() > 0; }

  // Sets the free entries, with any intercepts first. Returns the diagonal of AᵀHA for them.
  Numbers select(const Selection& free) {
    free_ = &free;
    if (!has_weights_ || diagonal_debt_ > kDiagonalCost) {
      weights_ = f_.loss.mean_curvatures(f_.at);
      mass_ =
          sum_of_lanes(std::accumulate(weights_.lanes().begin(), weights_.lanes().end(), kZero));
      has_weights_ = true;
      diagonal_debt_ = 0;
      ++version_;
    }
    Selection unknown;
    for (const Selection::Entry& entry : free.entries) {
      if (std::exchange(columns_[entry.column].version, version_) == version_) continue;
      A_.select(entry.column * A_.outputs(), unknown);
    }
    A_.for_moments(unknown, weights_, f_.team, [&](Index a, Moments sums) {
      Column& column = columns_[unknown.entries[a].column];
      const bool is_centred = A_.intercepts() > 0 && unknown.entries[a].column > 0;
      column.mean = is_centred ? sums.first / mass_ : 0;
      column.spread = std::max(sums.second - column.mean * sums.first, kLostDigits * sums.second);
    });
    Numbers diagonal = means_ = Numbers(free.size());
    for (Index a = 0; a < free.size(); ++a) {
      means_[a] = columns_[free.entries[a].column].mean;
      diagonal[a] = columns_[free.entries[a].column].spread;
    }
    return diagonal;
  }

  // Iterates until the residual has fallen to the share `accuracy` of the right side.
  Direction solve(const Numbers& right, const PenaltyCurvature& r, double accuracy) {
    const Index size = free_->size();
    inverses_ = Numbers(size);
    for (Index a = 0; a < size; ++a) inverses_[a] = 1 / (r.metric[a] + r.shift[a] + 1e-290);
    if (r.is_low_rank) drop_factor();
    if (has_factor()) update_factor(r);
    Direction found{Numbers(size), A_.over_rows()};
    Numbers image = A_.over_rows();
    Numbers residual = right;
    Numbers search = precondition(residual, r);
    double energy = residual.dot(search);
    double goal = accuracy * accuracy * energy;
    const double iteration_cost = 2.0 * static_cast<double>(free_->cost());
    bool may_factorize = fits_factor();
    for (Index left = kLeastIterations + 4 * size; left > 0 && energy > goal; --left) {
      image.clear();
      A_.add_product(*free_, search, image, f_.team);
      const Numbers product = multiply(search, image, r);
      const double length = energy / search.dot(product);
      if (!(length > 0 && length < kInfinity)) break;
      found.step.add(length, search);
      found.image.add(length, image);
      residual.add(-length, product);
      Numbers next = precondition(residual, r);
      const double last = std::exchange(energy, residual.dot(next));
      if (energy <= goal) break;
      ++diagonal_debt_;
      factor_debt_ += iteration_cost + (has_factor() ? solve_cost() : 0);
      if (may_factorize && factor_debt_ > factor_cost()) {
        drop_factor();
        curvatures_ = f_.at.curvatures;
        update_factor(r);
        may_factorize = false;
        left = kLeastIterations;
        next = precondition(residual, r);
        energy = residual.dot(next);
        goal = accuracy * accuracy * (energy + right.dot(found.step));
      } else {
        next.add(energy / last, search);
      }
      search = std::move(next);
    }
    return found;
  }

  // Multiplies by the matrix.
  [[nodiscard]] Numbers multiply(const Numbers& step, const PenaltyCurvature& r) const {
    Numbers image = A_.over_rows();
    A_.add_product(*free_, step, image, f_.team);
    return multiply(step, std::move(image), r);
  }

 private:
  static constexpr Index kAbsent = -1;
  static constexpr Index kLeastIterations = 16;
  static constexpr Index kDiagonalCost = 16;  // In iterations.
  static constexpr Index kLargestFactor = 4096;
  static constexpr double kLostDigits = 0x1p-46;

  struct Column {
    double mean = 0, spread = 0;
    Index version = 0;  // Of the weights.
  };

  [[nodiscard]] bool fits_factor() const {
    const Index size = free_->size();
    return size <= kLargestFactor && 32 * size * size <= f_.call.settings().memory;
  }
  [[nodiscard]] double solve_cost() const {
    const auto size = static_cast<double>(free_->size());
    return size * (size / 4 + 32);
  }
  [[nodiscard]] double factor_cost() const {
    const Index each = free_->cost() / 2 + A_.outputs() * f_.call.rows() / 2;
    return static_cast<double>(free_->size()) * (static_cast<double>(each) + solve_cost() / 6);
  }

  [[nodiscard]] Numbers multiply(const Numbers& step, Numbers image,
                                 const PenaltyCurvature& r) const {
    f_.loss.multiply(f_.at.curvatures, image);
    Numbers product = A_.correlate(*free_, image, f_.team);
    const Span sums = product.lanes();
    for (size_t v = 0; v < sums.size(); ++v) sums[v] += r.shift.lanes()[v] * step.lanes()[v];
    for (const Group& group : r.groups) {
      double along = 0;
      for (Index a = group.first; a < group.end; ++a) along += r.v[a] * step[a];
      for (Index a = group.first; a < group.end; ++a) product[a] -= along * r.v[a];
    }
    return product;
  }

  [[nodiscard]] Numbers precondition(const Numbers& residual, const PenaltyCurvature& r) const {
    return has_factor() ? by_factor(residual) : by_diagonal(residual, r);
  }

  [[nodiscard]] Numbers by_factor(const Numbers& residual) const {
    Numbers ordered(factor_.size());
    for (Index b = 0; b < factor_.size(); ++b) ordered[b] = residual[order_[b]];
    const Numbers solved = factor_.solve(std::move(ordered));
    for (Index b = 0; b < factor_.size(); ++b) ordered_[order_[b]] = solved[b];
    return ordered_;
  }

  [[nodiscard]] Numbers by_diagonal(const Numbers& residual, const PenaltyCurvature& r) const {
    const Index centred = A_.intercepts() > 0 ? free_->size() : 0;
    const auto intercept_of = [&](Index a) { return free_->entries[a].output; };
    Numbers z = residual;
    for (Index a = A_.intercepts(); a < centred; ++a) z[a] -= means_[a] * residual[intercept_of(a)];
    const Span scaled = z.lanes();
    for (size_t v = 0; v < scaled.size(); ++v) scaled[v] *= inverses_.lanes()[v];
    for (const Group& group : r.groups) {  // The formula of Sherman and Morrison.
      double along = 0;
      double taken = 0;
      for (Index a = group.first; a < group.end; ++a) {
        along += r.v[a] * z[a];
        taken += r.v[a] * r.v[a] * inverses_[a];
      }
      along /= std::max(1 - taken, kLostDigits);
      for (Index a = group.first; a < group.end; ++a) z[a] += along * r.v[a] * inverses_[a];
    }
    for (Index a = A_.intercepts(); a < centred; ++a) z[intercept_of(a)] -= means_[a] * z[a];
    return z;
  }

  void drop_factor() {
    factor_ = {};
    factored_ = {};
    factor_debt_ = 0;
  }

  // Gives the factor the free entries and no others, unless that is no cheaper than forming it.
  void update_factor(const PenaltyCurvature& r) {
    const Index size = free_->size();
    for (Index a = 0; a < size; ++a) places_[A_.place(free_->entries[a])] = a;
    Selection kept;
    std::vector<Index> leaving;
    order_.clear();
    for (Index b = 0; b < factor_.size(); ++b) {
      const Index t = A_.place(factored_.entries[b]);
      const Index a = std::exchange(places_[t], kAbsent);
      if (a == kAbsent) {
        leaving.push_back(b);
        continue;
      }
      order_.push_back(a);
      A_.select(t, kept);
    }
    const bool is_kept =
        !has_factor() || (fits_factor() && size + std::ssize(leaving) <= 2 * kept.size());
    for (Index k = std::ssize(leaving); is_kept && k-- > 0;) factor_.remove(leaving[k]);
    factored_ = std::move(kept);
    auto group = r.groups.begin();
    for (Index a = 0; a < size; ++a) {
      if (group != r.groups.end() && a >= group->end) ++group;
      const Index earlier = group != r.groups.end() && a >= group->first ? a - group->first : 0;
      const bool is_new = std::exchange(places_[A_.place(free_->entries[a])], kAbsent) != kAbsent;
      if (is_new && is_kept) append(a, earlier, r);
    }
    if (!is_kept) drop_factor();
    ordered_ = Numbers(size);
  }

  // Groups enter whole, so the `earlier` entries of this one's group are the factor's last.
  void append(Index a, Index earlier, const PenaltyCurvature& r) {
    Selection alone;
    A_.select(A_.place(free_->entries[a]), alone);
    Numbers one(1);
    one[0] = 1;
    Numbers image = A_.over_rows();
    A_.add_product(alone, one, image, f_.team);
    f_.loss.multiply(curvatures_, image);
    A_.select(A_.place(free_->entries[a]), factored_);
    order_.push_back(a);
    Numbers column = A_.correlate(factored_, image, f_.team);
    const Index last = factor_.size();
    for (Index back = 0; back <= earlier; ++back) column[last - back] -= r.v[a] * r.v[a - back];
    const double diagonal = column[last] + r.shift[a];
    factor_.append(std::move(column), diagonal, kLostDigits / inverses_[a]);
  }

  const Objective& f_;
  const Columns& A_;
  const Selection* free_ = nullptr;

  Numbers weights_;  // Of the rows, for the diagonal.
  bool has_weights_ = false;
  double mass_ = 0;  // Their sum.
  Index version_ = 0, diagonal_debt_ = 0;
  std::vector<Column> columns_;
  Numbers means_, inverses_;  // For the free entries.

  Cholesky factor_;
  Numbers curvatures_;         // Those of the factor.
  Selection factored_;         // The entries of the factor,
  std::vector<Index> order_;   // and their places among the free ones.
  std::vector<Index> places_;  // Room for the place of each entry among the free ones.
  mutable Numbers ordered_;
  double factor_debt_ = 0;
};

}  // namespace jaxerm::wide
