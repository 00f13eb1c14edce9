// From the solver's point to what the user gets: coefficients in their dtype, with a gap as
// rounded.
#pragma once

#include "certificate.h"

namespace jaxerm::wide {

// Where a solver has stopped.
struct Standing {
  double stretch;    // The multiple of θ that is proposed. It is 1 unless there is a ball.
  double objective;  // There.
  double gap;        // As if the arithmetic were exact.
};

struct Answer {
  Numbers coefficients;
  Verdict verdict;
};

// Returns the weighted mean of one output's scores.
inline double mean_score(const Objective& f, const Numbers& scores, Index k) {
  const Problem& rows = f.loss.rows();
  Lanes sum = kZero;
  for (Index i = 0; i < rows.design().rows(); ++i) {
    const Lanes w = rows.weights(0, i);
    sum += w > 0 ? w * scores.lanes()[rows.place(k, i)] : kZero;
  }
  return sum_of_lanes(sum);
}

// Returns the scores of x with θ multiplied by `stretch`. Intercepts keep their means in place.
inline Numbers stretched_scores(const Objective& f, double stretch) {
  Numbers scores = f.at.values;
  const Index count = f.loss.rows().design().rows();
  for (Index k = 0; k < f.A.outputs(); ++k) {
    const double mean = f.A.intercepts() > 0 ? mean_score(f, scores, k) : 0;
    for (Lanes& score : scores.lanes().subspan(k * count, count))
      score = mean + stretch * (score - mean);
  }
  return scores;
}

class Rounding {
 public:
  Rounding(const Objective& objective, const Standing& standing, double tol)
      : f_(objective),
        rows_(f_.loss.rows()),
        standing_(standing),
        unit_(f_.call.epsilon(kCoefficients)),
        goal_{broadcast(standing.objective), broadcast(f_.scale_of(standing.objective)),
              broadcast(tol)},
        bound_{broadcast(std::max(standing.objective - standing.gap, 0.0)),
               broadcast(proved_bound(objective))} {}

  [[nodiscard]] Answer conclude() const {
    Answer best = conclude(1);
    // Rounding may put margins just inside a kink. Widening them costs less.
    const bool has_margins = rows_.loss().is_margin() && !f_.loss.is_smooth() && !f_.r.is_ball();
    for (Index units = 4; units <= kWidestStretch && has_margins; units *= 8) {
      if (any(best.verdict.converged)) break;
      Answer wider = conclude(1 + static_cast<double>(units) * unit_);
      if (any(wider.verdict.converged | (wider.verdict.gap < best.verdict.gap / 2))) {
        best = std::move(wider);
      }
    }
    return best;
  }

 private:
  [[nodiscard]] double rounded(double value) const {
    if (unit_ == kEpsilon || value == 0) return value;
    const volatile auto single = static_cast<float>(value);  // As in `to_single_precision`.
    return single;
  }

  [[nodiscard]] Answer conclude(double widening) const {
    double stretch = widening * standing_.stretch;
    if (f_.r.is_ball()) {
      const double margin = unit_ / 2 + static_cast<double>(f_.A.entries() + 4) * kEpsilon;
      stretch = std::min(stretch, f_.r.radius() * (1 - margin) / f_.r.norm(f_.x));
    }
    Numbers x(f_.A.entries());
    for (Index t = f_.A.intercepts(); t < f_.A.entries(); ++t) x[t] = rounded(stretch * f_.x[t]);
    Scores at = f_.new_scores();
    f_.A.add_product(f_.A.all(), x, at.values, f_.team);
    if (f_.A.intercepts() > 0) add_intercepts(widening, x, at.values);
    f_.loss.evaluate(at);
    const double penalty = f_.r.own_value(x);
    const double objective = at.loss + penalty;
    const double error = loss_error(f_, x, at);
    const double relative = f_.sum_error() + static_cast<double>(f_.A.entries()) * kEpsilon;
    const auto judge_forgiving = [&](Lanes rise) {
      return judge(goal_, bound_, broadcast(objective),
                   broadcast(objective * (1 + relative) + error), rise, unit_);
    };
    Verdict verdict = judge_forgiving(kZero);
    if (!any(verdict.converged)) {
      verdict = judge_forgiving(16 * unit_ * rows_.baseline());
      // An optimum of zero has no relative gap.
      const bool is_rounding =
          !f_.r.is_ball() || at.loss <= 32 * unit_ * f_.scale_of(rows_.baseline()[0]);
      const bool is_zero =
          penalty == 0 &&
          (at.loss <= negligible_loss(rows_, unit_)[0] ||
           (is_rounding && standing_.objective <= std::max(error, f_.negligible())));
      verdict.converged |= is_zero ? is_finite(verdict.gap) : kNone;
    }
    return {std::move(x), verdict};
  }

  // Each intercept makes up for what stretching and rounding θ do to the mean of its scores.
  void add_intercepts(double widening, Numbers& x, Numbers& scores) const {
    const Index count = rows_.design().rows();
    const bool is_unchanged = unit_ == kEpsilon && !f_.r.is_ball() && widening == 1;
    for (Index k = 0; k < f_.A.intercepts(); ++k) {
      x[k] = f_.x[k];
      if (!is_unchanged)
        x[k] = widening * mean_score(f_, f_.at.values, k) - mean_score(f_, scores, k);
    }
    f_.centre_intercepts(x);
    for (Index k = 0; k < f_.A.intercepts(); ++k) {
      x[k] = rounded(x[k]);
      for (Lanes& score : scores.lanes().subspan(k * count, count)) score += x[k];
    }
  }

  const Objective& f_;
  const Problem& rows_;
  Standing standing_;
  double unit_;  // The spacing of the results' floats at 1.
  Goal goal_;
  LowerBound bound_;
};

}  // namespace jaxerm::wide
