// From a solver's point to what the user gets: coefficients in their dtype, with a gap as rounded.
#pragma once

#include "proposal.h"

namespace jaxerm {

struct Verdict {
  Lanes objective, gap;
  Mask converged;
};

struct Conclusion : Verdict {
  Vector coefficients;  // As x, but with the intercepts of the user's own X.

  void take(Mask lanes, const Conclusion& other) {
    assign(lanes, other.coefficients, coefficients);
    objective = lanes ? other.objective : objective;
    gap = lanes ? other.gap : gap;
    converged = lanes ? other.converged : converged;
  }
};

// Adds to each intercept this multiple of centre·θ. It is 1 from the user's variables to x.
inline void shift_intercepts(const Problem& problem, Span x, double multiple) {
  const Design& design = problem.design();
  for (Index k = 0; k < problem.outputs() && design.has_intercept(); ++k) {
    x[problem.intercept_of(k)] += multiple * dot(design.centre(), x.subspan(k * design.columns()));
  }
}

// Returns the objective below which a smooth loss is as near to zero as steps can take it.
inline Lanes negligible_loss(const Problem& problem, double unit) {
  return 256 * unit * unit * problem.tolerance_scale(problem.baseline());
}

// Bounds how much the loss can rise beyond first order, if the inputs change by this norm.
inline Lanes curved(const Sample& rows, Lanes curvature_norm, Lanes change) {
  const Lanes peak = rows.loss().peak_curvature();
  const Lanes nearby = change < 0.5 ? 2 * curvature_norm : kInfinite;
  return (peak < kInfinity ? peak * rows.weight_norm : nearby) * change * change;
}

// Judges rounded coefficients, whose objective is computed as `objective` and is at most `highest`.
// A solver that met its goal is not blamed for a rise of `forgiven`. `unit` is the spacing of the
// results' floats at 1.
inline Verdict judge(const Goal& goal, const LowerBound& bound, Lanes objective, Lanes highest,
                     Lanes forgiven, double unit) {
  // Below this objective, squares that underflow could hide an error.
  constexpr double kLeastObjective = 1e-120;
  const auto rounded = [&](Lanes a) { return unit > kEpsilon ? to_single_precision(a) : a; };
  const Lanes allowed = goal.allowance();
  // Only columns that are collinear but for rounding can put a point below the bound.
  const Lanes gap = abs(highest - bound.proved) + kLeastObjective * kEpsilon;
  const Mask is_met = (objective - bound.measured <= allowed + unit * goal.scale) |
                      ((goal.objective - bound.measured <= allowed) &
                       (objective - goal.objective <= allowed + forgiven));
  const Mask converged =
      is_met & (gap <= allowed + kRoundingShare * goal.scale) & is_finite(rounded(objective));
  // It also covers the rounding of the objective, unless far targets make that dwarf it.
  const Lanes shown = (gap + clip(rounded(objective) - highest, kZero, allowed)) * (1 + unit) +
                      (unit > kEpsilon ? std::numeric_limits<float>::min() : 0);
  return {rounded(objective), shown < kInfinity ? rounded(shown) : kInfinite, converged};
}

// Margins are widened by at most so many units of the results' floats.
constexpr Index kWidestStretch = 2048;

class Rounding {
 public:
  // `penalty` is the user's own, which the problem's may have relaxed.
  Rounding(Problem& problem, const Penalty& penalty, const Proposal& proposal)
      : problem_(problem),
        design_(problem.design()),
        r_(penalty),
        proposal_(proposal),
        unit_(design_.call().epsilon(kCoefficients)) {}

  // Concludes from x, which has the scores of the proposal's point.
  Conclusion conclude(const Vector& x, Mask open) {
    round(x, 1);
    if (const std::optional<Conclusion> near = by_expansion();
        near && !any(open & ~near->converged)) {
      return *near;
    }
    Conclusion best = by_evaluation(open);
    if (!problem_.loss().is_margin() || problem_.loss().has_no_minimum()) return best;
    // Rounding may put margins just inside a kink, and Newton's steps may leave them just short of
    // where a smooth loss is zero. Widening them costs less.
    const double widest =
        problem_.loss().kinks().empty() ? kWidestSmoothStretch : kWidestStretch * unit_;
    for (Index units = 4; static_cast<double>(units) * unit_ <= widest; units *= 8) {
      if (!any(open &= ~best.converged)) break;
      round(x, 1 + static_cast<double>(units) * unit_);
      const Conclusion wider = by_evaluation(open);
      best.take(open & (wider.converged | (wider.gap < best.gap / 2)), wider);
    }
    return best;
  }

 private:
  static constexpr double kWidestSmoothStretch = 0x1p-12;
  static constexpr double kLostPenalty = 4 * kEpsilon;  // Of the baseline.
  // A row fits exactly if errors of so many units in the terms of its score explain its loss.
  static constexpr double kNoiseUnits = 32;

  [[nodiscard]] Lanes rounded(Lanes a) const {
    return unit_ > kEpsilon ? to_single_precision(a) : a;
  }

  // The intercept comes second, and makes up for what rounding θ does to the columns' centres.
  void round(const Vector& x, double stretch) {
    coefficients_.assign(r_.size(), kZero);
    add_multiple(broadcast(stretch), x, coefficients_);
    r_.retract(coefficients_, unit_ / 2 + static_cast<double>(r_.size()) * kEpsilon);
    for (Index t = 0; t < r_.size(); ++t) {
      if (t % design_.columns() < design_.features()) coefficients_[t] = rounded(coefficients_[t]);
    }
    shift_intercepts(problem_, coefficients_, -1);
    problem_.centre_classes(coefficients_, design_.features());
    for (Index k = 0; k < problem_.outputs() && design_.has_intercept(); ++k) {
      coefficients_[problem_.intercept_of(k)] = rounded(coefficients_[problem_.intercept_of(k)]);
    }
    x_ = coefficients_;
    shift_intercepts(problem_, x_, 1);
    // The intercepts of x_ are rounded sums, so their terms count among those of each score.
    sizes_ = x_;
    for (Index t = 0; t < r_.size() && design_.has_intercept(); ++t) {
      Lanes& size = sizes_[problem_.intercept_of(t / design_.columns())];
      size = abs(size) + abs(design_.centre()[t % design_.columns()] * x_[t]);
    }
  }

  // Where rounding moves the scores little, the latest evaluation gives the objective.
  [[nodiscard]] std::optional<Conclusion> by_expansion() const {
    if (!proposal_.at) return {};
    const Evaluation& at = *proposal_.at;
    Vector move = x_;
    add_multiple(-kOne, proposal_.x, move);
    if (problem_.loss().is_softmax()) problem_.centre_classes(move);
    const Lanes change = design_.score_norm(move);
    const Lanes error =
        input_error(problem_, sizes_) + input_error(problem_, proposal_.x) + at.input_drift;
    const Lanes unknown = curved(problem_, at.curvature_norm, change + error);
    const Lanes objective = at.loss + dot(at.gradient, move) + r_.value(x_);
    if (any(~(unknown <= unit_ / 16 * objective))) return {};
    return judge(objective,
                 unknown + at.slope_norm * (error + relative_error(problem_) * change) +
                     at.gradient_drift * change + at.loss_drift,
                 kZero);
  }

  Conclusion by_evaluation(Mask open) {
    const Evaluation at = problem_.evaluate(x_, false);
    const Lanes objective = at.loss + r_.value(x_);
    const Lanes error = input_error(problem_, sizes_);
    const Lanes by_norms = at.slope_norm * error + curved(problem_, at.curvature_norm, error);
    Conclusion found = judge(objective, by_norms, kZero);
    open &= ~found.converged | (by_norms > proposal_.goal.allowance());
    if (!any(open)) return found;
    // A solver that met its goal is not blamed for a few units of the loss at the origin.
    const Lanes forgiven = 16 * unit_ * problem_.baseline();
    found.take(open, judge(objective, min(rise_by_row(), by_norms), forgiven));
    if (const Mask may_be_zero = open & ~found.converged & is_finite(found.gap); any(may_be_zero)) {
      found.converged |= may_be_zero & fits_exactly(at.loss);
      // With θ = 0 the scores are the intercepts, and nothing in a residual of zero was rounded.
      const bool is_plain = !problem_.loss().has_no_minimum() && !design_.call().has(kOffset);
      if (is_plain) found.gap = may_be_zero & is_null() & (objective == 0) ? kZero : found.gap;
    }
    return found;
  }

  // Bounds what the errors of the inputs add to the loss.
  [[nodiscard]] Lanes rise_by_row() const {
    const Lanes peak = problem_.loss().peak_curvature();
    const std::vector<Kink>& kinks = problem_.loss().kinks();
    return over_sizes(
        problem_, sizes_, problem_.tangents(), {}, 1,
        [&](Index k, Index i, Lanes& size, const Tangent& at, Span sums) {
          const Lanes error = input_units(problem_) * size;
          const Lanes u = problem_.inputs[problem_.place(k, i)];
          Lanes rise = error * (abs(at.slope) + peak * error);
          if (!problem_.loss().is_softmax()) {  // By convexity the worst is at an end.
            std::array<Tangent, 1> end;
            rise = kZero;
            for (const Lanes moved : {u - error, u + error}) {
              problem_.tangents_at({&moved, 1}, k, i, end);
              rise = max(rise, kinks.empty() ? abs(end[0].slope) * error *
                                                   indicator(end[0].slope * (moved - u) > 0)
                                             : end[0].value - at.value);
            }
          }
          sums[0] += problem_.weights(0, i) * rise;
        })[0];
  }

  [[nodiscard]] Mask is_null() const {
    Mask found = kAll;
    for (Index t = 0; t < r_.size(); ++t) {
      if (t % design_.columns() < design_.features()) found &= x_[t] == 0;
    }
    return found;
  }

  // An optimum of zero has no relative gap. So a fit also converges if it has no penalty to speak
  // of, and rounding explains the loss of every row.
  [[nodiscard]] Mask fits_exactly(Lanes loss) const {
    const Lanes level = negligible_loss(problem_, unit_);
    const Mask is_free = problem_.penalty.has_costless_feature(design_) | is_finite(r_.radius);
    const Mask may_be =
        (r_.value(x_) <= (is_free ? max(level, kLostPenalty * problem_.baseline()) : kZero)) &
        (is_null() | (loss <= kNoiseUnits * unit_ * problem_.tolerance_scale(problem_.baseline())));
    if (!any(may_be)) return kNone;
    if (problem_.loss().has_no_minimum() && !problem_.loss().is_deviance()) {
      return may_be & (loss <= level);
    }
    const auto mean = [&](auto function) {
      return over_sizes(problem_, sizes_, problem_.tangents(), {}, 1,
                        [&](Index, Index i, Lanes& size, const Tangent& at, Span sums) {
                          sums[0] += problem_.weights(0, i) * function(size, at);
                        })[0] /
             static_cast<double>(problem_.outputs());
    };
    // A row is also moved by the others' rounding. Their geometric mean is deaf to outliers.
    const Lanes floor = unit_ * mean([](Lanes size, const Tangent&) { return size; }) + 1e-300;
    const Lanes usual =
        exp(mean([&](Lanes size, const Tangent&) { return log(size > 0 ? size : floor); })).value;
    const Lanes peak = problem_.loss().peak_curvature();
    const Lanes unexplained = mean([&](Lanes size, const Tangent& at) {
      const Lanes noise = kNoiseUnits * unit_ * (size + usual);
      const Lanes curvature = peak < kInfinity ? peak : at.curvature;
      const bool is_smooth = problem_.loss().kinks().empty();
      return indicator(~(at.value <= noise * (is_smooth ? curvature * noise : 2 * at.slope)));
    });
    return may_be & ((unexplained == 0) | (loss <= level));
  }

  // `error` bounds how far the true objective can be above the computed one.
  [[nodiscard]] Conclusion judge(Lanes objective, Lanes error, Lanes forgiven) const {
    const Lanes highest = objective * (1 + relative_error(problem_)) + error;
    return {jaxerm::judge(proposal_.goal, proposal_.bound, objective, highest, forgiven, unit_),
            coefficients_};
  }

  Problem& problem_;
  const Design& design_;
  const Penalty& r_;
  const Proposal& proposal_;
  double unit_;  // The spacing of the results' floats at 1.
  Vector coefficients_, x_;
  Vector sizes_;  // Their products with |A| bound the sizes of the scores' terms.
};

}  // namespace jaxerm
