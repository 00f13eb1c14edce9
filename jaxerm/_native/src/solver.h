// Solving one group of members. Each attempt is slower and surer than the one before, and goes on
// only in the lanes that have not met their goal.
#pragma once

#include "conclusion.h"
#include "dense_model.h"
#include "interior_point.h"
#include "newton.h"
#include "refinement.h"
#include "secant_model.h"
#include "separation.h"

namespace jaxerm {

// What a group has in common with the one before. With the same rows it starts from that solution.
enum class Shared { kNothing, kHessian, kRows };

class Solver {
 public:
  explicit Solver(Problem& problem)
      : problem_(problem),
        design_(problem.design()),
        r_(problem.penalty),
        newton_(problem),
        dense_(problem),
        secant_(problem),
        interior_point_(problem) {}

  void load(const Members& members, Shared shared) {
    if (shared != Shared::kRows) problem_.load_rows(members);
    const Lanes multiplier = r_.multiplier;
    r_.load(design_, members);
    given_ = r_;
    find_collinear_columns();
    start_ = problem_.origin;
    if (design_.call().has(kStart)) read_start(members);
    proposal_ = {};
    is_unbounded_ = problem_.lacks_a_class;
    if (!problem_.loss().kinks().empty()) return;
    if (shared == Shared::kRows && !collinear_ && newton_.can_go_on()) {
      if (r_.ball != Ball::kNone) r_.set_multiplier(multiplier);
      return;
    }
    newton_.start(start_,
                  is_coarse(design_.call().of(kTol, members)(0, 0)) && !design_.call().has(kExact));
    if (shared == Shared::kHessian) return;
    dense_.forget();
    secant_.forget();
  }

  void solve(Lanes tol, Lanes max_steps) {
    run({tol, tol <= kFineTol ? kFineAim * tol : tol / 2, max_steps, negligible(), is_coarse(tol)});
  }

  // Goes on until the active set shows.
  void solve_closely() {
    const double tol = problem_.loss().kinks().empty() ? kClosest : kKinkedTol;
    run({broadcast(tol), broadcast(kClosest), broadcast(kMostCloseSteps), negligible(), false});
  }

  // Finds the exact solution, which takes the place of the proposal where it is known.
  Refinement refine() {
    given_.multiplier = r_.multiplier;
    r_ = given_;
    if (r_.ball != Ball::kNone) r_.set_multiplier(r_.multiplier);
    // The slopes that prove a bound of zero are zero.
    const Mask has_slopes = proposal_.bound.measured > 0;
    const Tangents tangents = [&](Index, Index first, std::span<Tangent> each) {
      for (Tangent& at : each)
        at = {kZero, has_slopes ? proposal_.slopes[first++] : kZero, kZero, kZero};
    };
    proposal_.slopes.resize(design_.rows());
    const Mask is_unique = design_.is_finite() & ~is_unbounded_ & ~is_singular_;
    Refinement exact(problem_, proposal_.x, tangents, proposal_.goal.scale, is_unique);
    assign(exact.is_known(), exact.point().x, proposal_.x);
    proposal_.at.reset();
    return exact;
  }

  Conclusion conclude(Lanes tol) {
    proposal_.goal.tol = tol;
    Vector x = proposal_.x;
    if (problem_.loss().is_softmax()) remove_common_parts(x);
    Rounding rounding(problem_, given_, proposal_);
    Mask open = design_.is_finite() & ~is_unbounded_;
    if (!collinear_) return rounding.conclude(x, open);
    Vector shortest = x;
    for (Index k = 0; k < problem_.outputs(); ++k) {
      const Span own = Span(shortest).subspan(k * design_.columns(), design_.columns());
      add_multiple(-kOne, collinear_->part_of(own), own);
    }
    Conclusion best = rounding.conclude(shortest, open);
    if (any(open &= ~best.converged)) {
      const Conclusion other = rounding.conclude(x, open);
      best.take(open & (other.converged | (other.gap < best.gap / 2)), other);
    }
    return best;
  }

  [[nodiscard]] Lanes steps() const { return proposal_.steps; }
  // Marks the members that have no minimiser.
  [[nodiscard]] Mask is_unbounded() const { return is_unbounded_; }

 private:
  static constexpr double kCholeskySteps = 64;
  static constexpr double kClosest = 0x1p-44;
  static constexpr double kKinkedTol = 0x1p-30;
  static constexpr double kMostCloseSteps = 1000;
  // A ridge of this share of its column's mean square does not steer Newton's steps,
  static constexpr double kFaintRidge = 0x1p-46;
  // and one of this share is lost to the rounding of the gradient.
  static constexpr double kLostRidge = 0x1p-72;

  static bool is_coarse(Lanes tol) { return !any(tol <= kFineTol); }

  void run(const Stop& stop) {
    const bool is_smooth = problem_.loss().kinks().empty();
    const bool has_factor = problem_.size() <= kLargestFactor;
    Mask open = design_.is_finite();
    const auto attempt = [&](Effort effort) {
      is_smooth ? by_newton(stop, effort, open)
                : interior_point_.solve(start_, stop, effort, open, proposal_);
      open &= proposal_.is_open(stop) & ~is_unbounded_;
    };
    const bool tries_secants = !DenseModel::is_cheap(problem_) && SecantModel::serves(problem_);
    if (is_smooth && (tries_secants || !has_factor)) attempt(Effort::kQuick);
    if (!has_factor) return;
    if (any(open) || proposal_.x.empty()) attempt(Effort::kCareful);
    const Mask may_fall =
        r_.has_costless_feature(design_) & (stop.max_steps > 0) & design_.is_finite();
    if (problem_.loss().has_no_minimum() && any(may_fall)) {
      is_unbounded_ |= is_separable(problem_, proposal_.x, may_fall);
    }
    if (any(open &= ~is_unbounded_)) attempt(Effort::kLenient);
  }

  void by_newton(Stop stop, Effort effort, Mask open) {
    // No attempt may use up the steps that a surer one needs.
    if (effort != Effort::kLenient && problem_.size() <= kLargestFactor) {
      const double steps =
          effort == Effort::kQuick ? 24 + 8 * DenseModel::cost(problem_) : kCholeskySteps;
      stop.max_steps =
          min(stop.max_steps, proposal_.steps + std::floor(std::min(steps, 2 * kCholeskySteps)));
    }
    stop.is_coarse &= effort != Effort::kLenient;
    dense_.use_roots(effort == Effort::kLenient);
    Model& model = effort == Effort::kQuick ? static_cast<Model&>(secant_) : dense_;
    newton_.solve(model, stop, effort, open, proposal_);
  }

  [[nodiscard]] Lanes negligible() const {
    const Mask may_vanish = r_.has_costless_feature(design_) | is_finite(r_.radius) | is_unbounded_;
    if (!any(may_vanish)) return kZero;
    const Lanes level = problem_.loss().kinks().empty() ? negligible_loss(problem_, kEpsilon)
                                                        : 4 * kEpsilon * problem_.baseline();
    return may_vanish ? level : kZero;
  }

  // What the classes have in common only adds to a Euclidean norm. It goes as far as bounds allow.
  void remove_common_parts(Span x) const {
    Vector centred(x.begin(), x.end());
    problem_.centre_classes(centred);
    for (Index j = 0; j < design_.features(); ++j) {
      Lanes shift = x[j] - centred[j];
      for (Index t = j; t < r_.size(); t += design_.columns()) {
        shift = clip(shift, x[t] - r_.upper[t], x[t] - r_.lower[t]);
      }
      if (r_.groups.empty()) shift = r_.l1[j] > 0 ? kZero : shift;
      for (Index t = j; t < r_.size(); t += design_.columns()) x[t] -= shift;
    }
  }

  // A start that is worse than the origin gives way to it, unless no step is wanted.
  void read_start(const Members& members) {
    const Tables given = design_.call().of(kStart, members);
    for (Index t = 0; t < r_.size(); ++t)
      start_[t] = given(t / design_.columns(), t % design_.columns());
    shift_intercepts(problem_, start_, 1);
    for (Index t = 0; t < r_.size(); ++t)
      start_[t] = is_finite(start_[t]) ? start_[t] : problem_.origin[t];
    r_.retract(start_);
    Vector nearest = problem_.origin;
    r_.retract(nearest);
    const auto objective = [&](ConstSpan x) {
      return problem_.evaluate(x, false).loss + r_.value(x);
    };
    const Mask may_step = design_.call().of(kMaxSteps, members, 1)(0, 0) > 0;
    assign(may_step & ~(objective(start_) <= objective(nearest)), nearest, start_);
  }

  // Of collinear columns that nothing restrains, only some move. The shortest point with the same
  // scores is taken at the end, since no gap can tell it from the others.
  void find_collinear_columns() {
    collinear_.reset();
    is_singular_ = kNone;
    const Index features = design_.features();
    Masks is_loose(design_.columns(), kAll);
    Vector metric(design_.columns());
    Mask is_wanted = kNone;
    Mask has_ridge = kNone;
    const auto mean_square = [&](Index j) {
      return design_.norms()[j] * design_.norms()[j] / static_cast<double>(design_.call().rows());
    };
    for (Index j = 0; j < features; ++j) {
      is_loose[j] = (r_.l1[j] == 0) & (r_.l2[j] <= kFaintRidge * mean_square(j)) &
                    (r_.in_ball[j] == 0) & (r_.lower[j] == -kInfinity) & (r_.upper[j] == kInfinity);
      is_wanted |= is_loose[j];
      has_ridge |= is_loose[j] & (r_.l2[j] > 0);
    }
    if (!any(is_wanted) || problem_.size() > kLargestFactor) return;
    Vector weights(design_.rows());
    for (Index i = 0; i < design_.rows(); ++i) weights[i] = problem_.weights(0, i);
    Lanes unit = has_ridge ? kZero : broadcast(design_.call().epsilon(kX));
    collinear_.emplace(problem_, weights, is_loose, unit);
    if (const Mask failed = collinear_->drop_unconfirmed(problem_, weights); any(failed)) {
      unit = failed ? kZero : unit;
      collinear_.emplace(problem_, weights, is_loose, unit).drop_unconfirmed(problem_, weights);
    }

    Mask is_lost = kAll;  // Whether the ridges are too faint to choose among the collinear columns.
    Lanes least = kInfinite;
    for (Index j = 0; j < design_.columns(); ++j) {
      if (j < features) is_lost &= ~is_loose[j] | (r_.l2[j] <= kLostRidge * mean_square(j));
      least = is_loose[j] & (r_.l2[j] > 0) ? min(least, r_.l2[j]) : least;
      is_singular_ |= collinear_->is_dependent()[j];
    }
    if (!any(is_singular_)) return collinear_.reset();
    for (Index j = 0; j < features; ++j) metric[j] = has_ridge ? r_.l2[j] / least + kEpsilon : kOne;
    collinear_->set_metric(metric);
    for (Index t = 0; t < r_.size(); ++t) {
      const Index j = t % design_.columns();
      r_.is_fixed[t] |= is_lost & collinear_->is_dependent()[j];
      r_.l2[t] =
          is_lost & is_singular_ & is_loose[j] ? kZero : r_.l2[t];  // That keeps bounds true.
    }
  }

  Problem& problem_;
  const Design& design_;
  Penalty& r_;
  Penalty given_;  // The user's, of which r_ may have dropped faint ridges.
  Newton newton_;
  DenseModel dense_;
  SecantModel secant_;
  InteriorPoint interior_point_;
  std::optional<NullSpace> collinear_;
  Vector start_;
  Proposal proposal_;
  Mask is_unbounded_{}, is_singular_{};
};

}  // namespace jaxerm
