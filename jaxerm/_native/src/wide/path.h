// A start for the next member of a path under an ℓ2 penalty, from the latest solutions.
//
// Solutions change smoothly with the strength, so the next one is nearly in the span of the latest
// changes. Newton's method finds the best point there.
#pragma once

#include <deque>

#include "newton_system.h"

namespace jaxerm::wide {

class Path {
 public:
  void forget() {
    changes_.clear();
    last_.reset();
  }

  // Takes in the objective's point, which solved the member before. Returns whether it has moved.
  bool predict(Objective& f) {
    if (last_) {
      last_->step.add(-1, f.x);
      last_->image.add(-1, f.at.values);
      const bool has_moved = last_->step.dot(last_->step) > kLeastPivot * f.x.dot(f.x);
      if (has_moved) changes_.push_front(std::move(*last_));
      if (std::ssize(changes_) > kMemory) changes_.pop_back();
    }
    last_ = {f.x, f.at.values};
    if (changes_.empty()) return false;
    Numbers ridge(f.A.entries());
    for (Index t = 0; t < f.A.entries(); ++t) ridge[t] = f.r.of(t, 1).l2;
    const Cholesky hessian = factorize(f, ridge);
    const double before = f.at.loss + f.r.own_value(f.x);
    for (Index k = 0; k < kSteps; ++k) step(f, ridge, hessian);
    // Large shares magnify the rounding of the changes' scores.
    f.score(f.x, f.at);
    if (f.at.loss + f.r.own_value(f.x) <= before) return true;
    f.x = last_->step;
    f.score(f.x, f.at);
    return true;
  }

 private:
  static constexpr Index kMemory = 6;
  static constexpr Index kSteps = 2;
  // Below this share of the square of x, or of its own, a change holds only the solver's own
  // errors.
  static constexpr double kLeastPivot = 0x1p-30;

  static Numbers times(const Numbers& ridge, Numbers x) {
    for (size_t v = 0; v < x.lanes().size(); ++v) x.lanes()[v] *= ridge.lanes()[v];
    return x;
  }

  // Returns the product of a change with a gradient, whose parts are in x and in the scores.
  static double along(const Direction& change, const Numbers& in_x, const Numbers& in_scores) {
    return change.step.dot(in_x) + change.image.dot(in_scores);
  }

  [[nodiscard]] Cholesky factorize(const Objective& f, const Numbers& ridge) const {
    Cholesky hessian;
    for (const Direction& change : changes_) {
      const Numbers in_x = times(ridge, change.step);
      Numbers in_scores = change.image;
      f.loss.multiply(f.at.curvatures, in_scores);
      const Index last = hessian.size();
      Numbers column(last + 1);
      for (Index a = 0; a <= last; ++a) column[a] = along(changes_[a], in_x, in_scores);
      const double diagonal = column[last];
      hessian.append(std::move(column), (1 + kLeastPivot) * diagonal,
                     kLeastPivot * diagonal + 1e-290);
    }
    return hessian;
  }

  // Takes Newton's step if that lowers the objective.
  void step(Objective& f, const Numbers& ridge, const Cholesky& hessian) const {
    const Numbers in_x = times(ridge, f.x);
    Numbers slopes(hessian.size());
    for (Index a = 0; a < hessian.size(); ++a) slopes[a] = along(changes_[a], in_x, f.at.slopes);
    const Numbers shares = hessian.solve(slopes);
    Numbers x = f.x;
    Scores at = f.at;
    for (Index a = 0; a < hessian.size(); ++a) {
      x.add(-shares[a], changes_[a].step);
      at.values.add(-shares[a], changes_[a].image);
    }
    f.loss.evaluate(at);
    if (!(at.loss + x.dot(times(ridge, x)) / 2 < f.at.loss + f.x.dot(in_x) / 2)) return;
    f.x = std::move(x);
    f.at = std::move(at);
  }

  std::deque<Direction> changes_;  // From one solution to the one before, the latest first.
  std::optional<Direction> last_;  // The latest solution, and its scores.
};

}  // namespace jaxerm::wide
