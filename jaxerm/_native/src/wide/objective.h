// One member's problem, and the point that its solvers move.
#pragma once

#include "../conclusion.h"
#include "loss_term.h"
#include "regularizer.h"

namespace jaxerm::wide {

struct Objective {
  Objective(const Problem& rows, const Columns& columns, Index member)
      : call(rows.design().call()),
        team(rows.design().team()),
        A(columns),
        loss(rows),
        r(call, columns, member),
        x(columns.entries()),
        gradient(columns.entries()),
        own_norms(columns.norms()),
        at(new_scores()) {}

  [[nodiscard]] Scores new_scores() const {
    return {.values = A.over_rows(), .slopes = A.over_rows(), .curvatures = A.over_rows()};
  }

  // Call this when the rows' weights have changed.
  void measure_columns() {
    if (!call.has(kWeights)) return;
    Numbers counted = A.over_rows();
    for (Index i = 0; i < loss.rows().design().rows(); ++i) {
      counted.lanes()[i] = loss.rows().weights(0, i) > 0 ? kOne : kZero;
    }
    own_norms = A.weighted_norms(counted, team);
  }

  // Evaluates the loss at a point, from fresh scores.
  void score(const Numbers& point, Scores& scores) const {
    scores.values.clear();
    A.add_product(A.all(), point, scores.values, team);
    loss.evaluate(scores);
  }

  // Brings these entries of the gradient up to date.
  void differentiate(const Selection& selection) {
    const Numbers found = A.correlate(selection, at.slopes, team);
    for (Index a = 0; a < selection.size(); ++a) gradient[A.place(selection.entries[a])] = found[a];
  }

  [[nodiscard]] Selection selection_of(const Groups& groups) const {
    Selection selection;
    for (const Group& group : groups) {
      for (Index t = group.first; t < group.end; ++t) A.select(t, selection);
    }
    return selection;
  }

  // For the softmax, takes off what the intercepts have in common, to which it is blind.
  void centre_intercepts(Numbers& v) const {
    const Index count = loss.rows().loss().is_softmax() ? A.intercepts() : 0;
    const double sum = std::accumulate(v.data(), v.data() + count, 0.0);
    for (Index k = 0; k < count; ++k) v[k] -= sum / static_cast<double>(count);
  }

  // Returns the objective below which a solver counts it as zero, where that can be the optimum.
  [[nodiscard]] double negligible() const {
    if (!r.is_ball() && !any(loss.rows().lacks_a_class)) return 0;
    const double unit = std::max(call.epsilon(kCoefficients) / 2, kEpsilon);
    return loss.is_smooth() ? negligible_loss(loss.rows(), unit)[0]
                            : 4 * unit * scale_of(loss.rows().baseline()[0]);
  }

  // Bounds the error of a sum over the rows, relative to the sum of its terms' sizes.
  [[nodiscard]] double sum_error() const {
    return kLossError + static_cast<double>(call.rows() + 64) * kEpsilon / 2;
  }

  // The gradient, with an allowance for its rounding that is to be forgiven.
  [[nodiscard]] Gradient forgiven_gradient() const {
    return {gradient, -kLossError * at.slope_norm};
  }

  [[nodiscard]] const Groups& near(double at_level) const {
    return r.near(x, {gradient, 0}, at_level);
  }

  // Returns the gap of the smoothed problem at the present level, if only these groups could move.
  // It leaves the intercepts out.
  [[nodiscard]] double inner_gap(const Groups& groups) const {
    return r.shortfall(groups, x, forgiven_gradient(), std::max(at.minorant, 0.0), level);
  }

  // Returns the part of an objective that `tol` is relative to.
  [[nodiscard]] double scale_of(double objective) const {
    return loss.rows().tolerance_scale(broadcast(objective))[0];
  }

  const Call& call;
  Team& team;
  const Columns& A;
  LossTerm loss;
  Regularizer r;
  double level = 1;  // Of the regularizer.
  Numbers x, gradient;
  // The columns' norms over the rows of positive weight. The solvers rank features by these, so
  // that held-out rows have no say among many minimisers.
  Numbers own_norms;
  Scores at;  // Steps update the scores, so they hold Ax only up to the rounding of those steps.
};

}  // namespace jaxerm::wide
