// The proximal Newton method with a line search, for a smooth loss.
#pragma once

#include "model.h"
#include "proposal.h"

namespace jaxerm {

class Newton {
 public:
  explicit Newton(Problem& problem) : problem_(problem), r_(problem.penalty) {}

  // Starts from x, or from the origin where the loss or its slopes overflow at x.
  void start(const Vector& x, bool is_coarse) {
    x_ = x;
    is_exposed_ = false;
    r_.retract(x_);
    const bool is_single =
        is_coarse && problem_.design().has_single_passes() && !problem_.loss().is_quadratic();
    at_ = problem_.evaluate(x_, true, is_single ? Precision::kSingle : Precision::kDouble);
    if (is_single && any(~at_.is_finite())) at_ = problem_.evaluate(x_, true);
    if (const Mask lost = ~at_.is_finite(); any(lost)) {
      assign(lost, problem_.origin, x_);
      r_.retract(x_);
      at_ = problem_.evaluate(x_, true);
    }
  }

  // Whether the latest point can be kept under new strengths. On a path, the first step then
  // predicts the next solution with no pass over X.
  [[nodiscard]] bool can_go_on() const {
    Vector inside = x_;
    r_.retract(inside);
    Mask is_sound = is_finite(at_.loss + at_.slope_norm);
    for (Index t = 0; t < r_.size(); ++t) is_sound &= inside[t] == x_[t];
    return !any(~is_sound);
  }

  // Goes on from the latest point, in the open lanes. The first step is always taken, so that a
  // fit from a nearby start shows what has changed.
  void solve(Model& model, const Stop& stop, Effort effort, Mask open, Proposal& proposal) {
    const Mask asked = open;
    // Where an entry costs nothing, the estimated gap cannot tell how near the optimum is.
    const Mask trusts_decrement =
        effort == Effort::kLenient ? kNone : r_.has_costless_feature(problem_.design());
    Lanes idle = kZero;
    Lanes gap = estimated_gap(effort);
    Lanes decrement = kInfinite;
    // Each of three measures of the distance to the optimum may alone show a gain.
    std::array<Lanes, 3> least{gap, kInfinite, kInfinite};
    double steps_left = 0;
    open &= is_finite(at_.loss) & (proposal.steps < stop.max_steps);
    while (any(open)) {
      const bool is_single = stop.is_coarse && !is_exposed_ && problem_.design().has_single_grams();
      model.refresh(at_, steps_left, is_single ? Precision::kSingle : Precision::kDouble);
      const Lanes before = objective();
      const Step step = search(model, open, stop, steps_left);
      const Lanes last_gap = std::exchange(gap, estimated_gap(effort));
      const Lanes after = objective();
      const Lanes last_decrement = std::exchange(decrement, step.decrement);
      Mask gained = after < before - noise();
      for (Index k = 0; const Lanes measure : {gap, decrement, kkt_violation()}) {
        const Mask is_less = (measure > 0) & (measure < least[k] / 2);
        least[k] = is_less ? measure : least[k];
        gained |= is_less;
        ++k;
      }
      proposal.steps += indicator(open);
      idle = open ? (gained ? kZero : idle + 1) : idle;

      const Goal goal{after, problem_.tolerance_scale(after), stop.aim};
      const Mask is_near =
          (gap <= goal.allowance()) |
          (trusts_decrement & (step.decrement <= kSmallDecrement * goal.allowance()));
      const Mask can_gain = asked & (idle < model.patience()) & (after > stop.negligible) &
                            (proposal.steps < stop.max_steps);
      open &= can_gain & ~is_near;
      if (!any(open)) {  // The estimate can be too low.
        propose(stop, Effort::kQuick, asked, proposal);
        open = can_gain & (gap <= goal.allowance()) &
               (after - proposal.bound.measured > proposal.goal.allowance());
        if (!any(open) && effort == Effort::kQuick) return;
      }
      const Lanes rate = trusts_decrement ? last_decrement / step.decrement : last_gap / gap;
      const Lanes left =
          log((trusts_decrement ? step.decrement : gap) / goal.allowance()) / log(rate);
      const Mask is_converging = (rate > 1) & step.is_full;
      steps_left = largest_lane(open ? (is_converging ? max(left, kOne) : kInfinite) : kZero);
    }
    propose(stop, effort, asked, proposal);
  }

 private:
  static constexpr double kSmallDecrement = 1.0 / 16;
  // Shares of the decrement. A full step that gains less than the first gives way to a search.
  static constexpr double kGoodDecrease = 0.125;
  static constexpr double kSufficientDecrease = 1e-4;
  static constexpr double kFlatSlope = 1e-2;  // Of that at the start of a line search.
  static constexpr double kNarrowBracket = 1e-6;
  static constexpr double kLongStep = 0x1p-10;    // A decrement of this share leaves more to do.
  static constexpr double kLeastForce = 0x1p-14;  // A thousand times single precision's errors.
  static constexpr Index kMostTrials = 64;

  struct Step {
    Lanes decrement;  // The fall in the objective that the gradient predicts for the full step.
    Mask is_full;
  };

  [[nodiscard]] Lanes objective() const { return at_.loss + r_.value(x_); }

  void propose(const Stop& stop, Effort effort, Mask lanes, Proposal& proposal) {
    const auto by = [&](Effort most) {
      proposal.x = x_;
      proposal.at = at_;
      proposal.goal = {objective(), problem_.tolerance_scale(objective()), stop.tol};
      lanes &= ~proposal.goal.is_met(proposal.bound);
      certify(problem_, x_, problem_.tangents(), &at_, proposal.goal, most, lanes, proposal.bound);
    };
    if (!at_.is_exact()) {
      if (!any(at_.drift() > 2 * allowed_drift(stop.tol))) {
        by(Effort::kQuick);
        if (!any(lanes & ~proposal.goal.is_met(proposal.bound))) return;
      }
      at_ = problem_.evaluate(x_, true);
    }
    by(effort);
  }

  // How much of a change in the objective may be rounding.
  [[nodiscard]] Lanes noise() const {
    const Lanes scores = at_.slope_norm * input_error(problem_, x_) / 16;
    return min(64 * kEpsilon * objective() + scores, 0x1p-30 * objective()) + at_.drift() / 64;
  }

  [[nodiscard]] Lanes kkt_violation() const {
    Vector miss = r_.optimal_gradient(x_, at_.gradient).value;
    for (Index t = 0; t < r_.size(); ++t)
      miss[t] = r_.is_fixed[t] ? kZero : miss[t] - at_.gradient[t];
    return sqrt(dot(miss, miss));
  }

  // What the quick certificate will measure, without its further pass over the rows. Its bounds on
  // rounding can forgive too much, so the last effort does without them.
  [[nodiscard]] Lanes estimated_gap(Effort effort) const {
    const Lanes slopes = effort == Effort::kLenient ? kZero : at_.slope_norm;
    const UncertainGradient computed{at_.gradient, gradient_errors(problem_, slopes)};
    UncertainGradient g{forgiven(computed, r_.optimal_gradient(x_, at_.gradient).value),
                        Vector(r_.size())};
    Lanes squares = kZero;
    if (problem_.design().has_intercept()) {
      Lanes curvature = kZero;
      for (Index k = 0; k < problem_.outputs(); ++k) {
        const Lanes imbalance = g.value[problem_.intercept_of(k)];
        squares += imbalance != 0 ? imbalance * imbalance / at_.curvature_sums[k] : kZero;
        curvature += at_.curvature_sums[k];
      }
      const Lanes drift = 2 * at_.curvature_norm * sqrt(ratio(squares, curvature));
      g.errors = gradient_errors(problem_, drift / relative_error(problem_));
      for (Index k = 0; k < problem_.outputs(); ++k) {
        g.value[problem_.intercept_of(k)] = g.errors[problem_.intercept_of(k)] = kZero;
      }
    }
    return shortfall(r_, x_, at_.loss, std::move(g), 0) + squares;
  }

  // Whether a step may rest on sums with single precision's errors. Along a direction that no
  // row sees, only the regularizer opposes them, and a slack ball or bounds would let θ run away.
  // Free features are safe, since those that depend on others are held.
  [[nodiscard]] bool resists_noise(Mask open) const {
    const Design& design = problem_.design();
    const Lanes force = r_.multiplier * (r_.ball == Ball::kL1 ? kOne : r_.radius);
    Mask yields = kNone;
    for (Index j = 0; j < design.features(); ++j) {
      const Mask is_slack = force < kLeastForce * at_.slope_norm * design.norms()[j];
      yields |=
          r_.in_ball[j] > 0 ? is_slack : r_.costs_nothing(j) & ~r_.is_free(j) & ~r_.is_fixed[j];
    }
    return !any(open & yields);
  }

  // Tries to update the evaluation after a step, for less than a pass in double precision. Either
  // the errors then stay small enough for the gap, or a later pass will clear them.
  bool follow(const Model& model, ConstSpan step, bool is_far, Lanes tol) {
    const Design& design = problem_.design();
    if (const Vector change = model.exact_change(step); !change.empty()) {
      at_ = problem_.extrapolate(at_, step, change, x_);
      return !any(~(at_.drift() <= tol / 16 * objective()));
    }
    if (!design.has_single_passes() || !problem_.is_latest(at_)) return false;
    const Lanes added = design.single_score_error() * design.score_norm(step) * at_.slope_norm;
    const bool is_harmless = r_.has_ridge(design) && !any(at_.drift() + added > allowed_drift(tol));
    if (!is_harmless && (!is_far || problem_.loss().is_quadratic())) return false;
    at_ = problem_.evaluate_after(at_, step, x_);
    return !any(~at_.is_finite());
  }

  [[nodiscard]] Lanes allowed_drift(Lanes tol) const {
    return kDriftShare * min(tol, kZero + kLargestDriftTol) * problem_.tolerance_scale(objective());
  }

  // Moves the open lanes toward the model's minimiser.
  Step search(Model& model, Mask open, const Stop& stop, double steps_left) {
    const Lanes tol = stop.tol / 2;
    const Lanes before = objective();
    const Lanes negligible = max(tol / 64, kZero + kEpsilon) * problem_.tolerance_scale(before);
    const auto minimize = [&] {
      model.expand(x_, at_.gradient);
      if (r_.ball == Ball::kNone) return model.minimize(tol / 2, open);
      return minimize_in_ball(model, r_, x_, at_.gradient, tol / 2, negligible, open);
    };
    Vector target = minimize();
    const bool was_exposed = std::exchange(is_exposed_, !resists_noise(open));
    if (is_exposed_ && !was_exposed && stop.is_coarse) {
      at_ = problem_.evaluate(x_, true);
      model.forget();
      model.refresh(at_, steps_left, Precision::kDouble);
      target = minimize();
    }
    const Vector origin = x_;
    Vector direction = target;
    add_multiple(-kOne, origin, direction);
    Vector change = at_.gradient;
    const Lanes decrement = -dot(at_.gradient, direction) - r_.change(origin, target);

    const Lanes ceiling = before + noise();
    // Returns the lanes in which a step of this length does not descend enough.
    const auto move = [&](Lanes length, double share = kSufficientDecrease,
                          bool may_drift = false) {
      for (Index t = 0; t < r_.size(); ++t) {
        const Lanes between = length > 0 ? origin[t] + length * direction[t] : origin[t];
        x_[t] = length == 1 ? target[t] : between;
      }
      r_.clip_to_bounds(x_);
      Vector step = x_;
      add_multiple(-kOne, origin, step);
      const bool is_far = steps_left > 2 || any(open & (decrement > kLongStep * before));
      if (!(may_drift && follow(model, step, is_far, stop.tol))) at_ = problem_.evaluate(x_, true);
      const Lanes wanted = share * length * max(decrement, kZero);
      return (length > 0) & ~(objective() <= ceiling - wanted);
    };
    Lanes length = indicator(open & is_finite(decrement));
    if (const Mask overshot = move(length, kGoodDecrease, stop.is_coarse && !is_exposed_);
        any(overshot)) {
      if (!problem_.is_latest(at_)) problem_.evaluate(x_, false);
      keep_inputs_at(origin);
      length = overshot ? best_length(origin, direction, decrement, overshot) : length;
      if (const Mask failed = move(length); any(failed)) move(length = failed ? kZero : length);
    }
    for (Index t = 0; t < r_.size(); ++t) {
      direction[t] = x_[t] - origin[t];
      change[t] = at_.gradient[t] - change[t];
    }
    model.learn(direction, change);
    return {decrement, length == 1};
  }

  // Leaves the inputs at x in the problem's `row_numbers`.
  void keep_inputs_at(ConstSpan x) {
    problem_.design().pass({.x = x, .outputs = problem_.outputs()}, [&](const Block& block) {
      problem_.to_inputs(block);
      problem_.for_entries(block, [&](Index k, Index i, Lanes& input) {
        problem_.row_numbers[problem_.place(k, i)] = input;
      });
    });
  }

  // Minimises the objective between `origin` and the full step, with no pass over X, by Newton's
  // method in a bracket. A loss whose curvature jumps needs this accuracy to find its active rows.
  [[nodiscard]] Lanes best_length(const Vector& origin, ConstSpan direction, Lanes decrement,
                                  Mask open) const {
    Lanes low = kZero;
    Lanes high = kOne;
    Lanes length = high / 2;
    open &= decrement > 0;
    length = open ? length : kZero;
    for (Index tries = 0; tries < kMostTrials && any(open); ++tries) {
      auto [slope, curvature] = derivatives_at(length);
      if (r_.ball == Ball::kNone) {
        Vector moved = origin;
        add_multiple(length, direction, moved);
        slope += dot(r_.gradient(moved), direction);
        for (Index t = 0; t < r_.size(); ++t) curvature += r_.l2[t] * direction[t] * direction[t];
      }
      open &= ~((abs(slope) <= kFlatSlope * decrement) | (high - low < kNarrowBracket * low));
      low = (open & (slope < 0)) ? length : low;
      high = (open & ~(slope < 0)) ? length : high;
      // Newton's steps are short where the loss is exponential, so every third one is a bisection.
      const Lanes newton = length - slope / curvature;
      const Lanes middle = low > 0 ? sqrt(low * high) : high / 16;
      const Mask is_usable = tries % 3 == 2 ? kNone : (newton > low) & (newton < high);
      length = open ? (is_usable ? newton : middle) : length;
    }
    return open ? low : length;
  }

  // Returns the first two derivatives of the loss along the step, at this share of it.
  [[nodiscard]] std::pair<Lanes, Lanes> derivatives_at(Lanes length) const {
    const auto change = [&](Index k, Index i) {
      return problem_.inputs[problem_.place(k, i)] - problem_.row_numbers[problem_.place(k, i)];
    };
    const Vector sums = problem_.over_rows(2, [&](const Block& block) {
      problem_.for_entries(block, [&](Index k, Index i, Lanes& input) {
        input = problem_.row_numbers[problem_.place(k, i)] + length * change(k, i);
      });
      problem_.loss().normalize(block.scores, block.size);
      std::array<Lanes, kMostBlockRows> means{};  // The softmax's curvature is a variance.
      problem_.for_tangents(block, problem_.tangents_in(block),
                            [&](Index k, Index i, Lanes&, const Tangent& at) {
                              const Lanes weighted = problem_.weights(0, i) * change(k, i);
                              block.sums[0] += weighted * at.slope;
                              block.sums[1] += weighted * change(k, i) * at.curvature;
                              means[i - block.first] += change(k, i) * at.curvature;
                            });
      for (Index r = 0; r < block.size && problem_.loss().is_softmax(); ++r) {
        block.sums[1] -= problem_.weights(0, block.first + r) * means[r] * means[r];
      }
    });
    return {sums[0], sums[1]};
  }

  Problem& problem_;
  Penalty& r_;
  Vector x_;
  Evaluation at_{};
  bool is_exposed_ = false;  // Whether the latest step failed `resists_noise`.
};

}  // namespace jaxerm
