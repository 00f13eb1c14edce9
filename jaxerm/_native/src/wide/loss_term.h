// The mean loss as a function of the scores.
//
// A loss φ with kinks is smoothed as in the method of multipliers. With a multiplier α for each row
// and a stiffness σ, it becomes max over s of su - φ*(s) - (s - α)²/2σ, and that s is its slope.
#pragma once

#include "../problem.h"
#include "numbers.h"

namespace jaxerm::wide {

// The loss at some scores. Its vectors are by (output, row).
struct Scores {
  Numbers values;
  Numbers slopes, curvatures;  // Of the smoothed loss in the scores, weights included.
  double loss = 0, smoothed = 0;
  double minorant = 0;  // The value here of the affine function below the loss with these slopes.
  double slope_norm = 0, curvature_norm = 0;
  double typical_curvature = 0;  // It is positive even where the loss is linear.
};

// A piecewise-linear profile that is zero from `left` to `right`, with slopes from low to high.
template <class Number>
struct Kinks {
  Number left, right, low, high;

  [[nodiscard]] Number value(Number u) const {
    return u < left ? low * (u - left) : (u > right ? high * (u - right) : Number{});
  }
  [[nodiscard]] Number conjugate(Number slope) const { return slope * (slope > 0 ? right : left); }
  // The slope of the smoothed profile.
  [[nodiscard]] Number slope(Number u, Number multiplier, Number stiffness) const {
    const Number v = multiplier + stiffness * u;
    return clip(v - clip(v, stiffness * left, stiffness * right), low, high);
  }
};

class LossTerm {
 public:
  // Of `rows`, only what is known of each row is used, and not the design.
  explicit LossTerm(const Problem& rows) : rows_(rows) {}

  [[nodiscard]] const Problem& rows() const { return rows_; }
  [[nodiscard]] bool is_smooth() const { return rows_.loss().kinks().empty(); }
  [[nodiscard]] Kinks<double> kinks() const {
    const Kink& first = rows_.loss().kinks().front();
    const Kink& last = rows_.loss().kinks().back();
    return {first.at[0], last.at[0], first.low[0], last.high[0]};
  }
  [[nodiscard]] double steepest() const { return std::max(-kinks().low, kinks().high); }

  // Fills in all that follows from the scores' values.
  void evaluate(Scores& at) const {
    enum : Index { kLoss, kSmoothed, kMinorant, kSlopes, kCurvatures, kSum, kPower, kCount };
    const double coupling = rows_.loss().is_softmax() ? 1 : 0;
    const Vector sums = for_rows(at, kCount, [&](const Row& row, Span own) {
      const Lanes slope = at.slopes.lanes()[row.place] = row.weight * row.sign * row.slope;
      const Lanes diagonal = at.curvatures.lanes()[row.place] = row.weight * row.curvature;
      const Lanes curvature = diagonal * (1 - coupling * row.curvature);
      own[kLoss] += row.weight * row.loss;
      own[kSmoothed] += row.weight * row.smoothed;
      own[kMinorant] += row.weight * row.minorant;
      own[kSlopes] += slope * slope;
      own[kCurvatures] += curvature * curvature;
      own[kSum] += curvature;
      own[kPower] += row.weight * row.slope * row.slope;
    });
    at.loss = sums[kLoss][0];
    at.smoothed = sums[kSmoothed][0];
    at.minorant = sums[kMinorant][0];
    at.slope_norm = std::sqrt(sums[kSlopes][0]);
    at.curvature_norm = std::sqrt(sums[kCurvatures][0]);
    const double secant = is_smooth() ? ratio(sums[kPower], sums[kLoss])[0] : stiffness / 16;
    at.typical_curvature = std::max({sums[kSum][0], secant, 1e-200});
  }

  // Multiplies a change of the scores by the Hessian with these curvatures, in place.
  void multiply(const Numbers& curvatures, Numbers& change) const {
    const ConstSpan c = curvatures.lanes();
    const Span v = change.lanes();
    for (size_t t = 0; t < v.size(); ++t) v[t] = c[t] > 0 ? c[t] * v[t] : kZero;
    const Index count = rows_.design().rows();
    for (Index i = 0; i < count && rows_.loss().is_softmax(); ++i) {  // It is diag(p) - ppᵀ.
      Lanes mean = kZero;
      for (size_t t = i; t < v.size(); t += count) mean += v[t];
      mean = ratio(mean, rows_.weights(0, i));
      for (size_t t = i; t < v.size(); t += count) v[t] -= c[t] * mean;
    }
  }

  // Returns for each row the mean over the outputs of the Hessian's diagonal, kept above zero.
  [[nodiscard]] Numbers mean_curvatures(const Scores& at) const {
    constexpr double kLeastShare = 1.0 / 128;
    const Index count = rows_.design().rows();
    const double coupling = rows_.loss().is_softmax() ? 1 : 0;
    const ConstSpan c = at.curvatures.lanes();
    Numbers means(count * kLanes);
    for (Index i = 0; i < count; ++i) {
      const Lanes w = rows_.weights(0, i);
      Lanes sum = kLeastShare * at.typical_curvature * w;
      for (size_t t = i; t < c.size(); t += count) sum += c[t] * (1 - coupling * ratio(c[t], w));
      means.lanes()[i] = sum / static_cast<double>(rows_.outputs());
    }
    return means;
  }

  // Takes the present slopes as the multipliers.
  void update_multipliers(const Scores& at) {
    for_rows(at, 0, [&](const Row& row, Span) { multipliers.lanes()[row.place] = row.slope; });
  }

  // What a vector of rows gives, for one output. Only `weight` itself holds the weights.
  struct Row {
    Index output, place;
    Lanes weight, sign, shift;
    Lanes loss, smoothed, minorant, slope, curvature;
  };

  // Calls visit(row, sums) on all rows, and returns the totals of the sums.
  template <class Visit>
  Vector for_rows(const Scores& at, Index sums, Visit visit) const {
    return rows_.over_rows(sums, [&](const Block& block) {
      rows_.for_entries(block, [&](Index k, Index i, Lanes& score) {
        score = at.values.lanes()[rows_.place(k, i)];
      });
      rows_.to_inputs(block);
      rows_.for_tangents(block, rows_.tangents_in(block),
                         [&](Index k, Index i, Lanes u, const Tangent& t) {
                           Row row{k,
                                   rows_.place(k, i),
                                   rows_.weights(0, i),
                                   rows_.signs(k, i),
                                   rows_.shifts(k, i),
                                   t.value,
                                   t.value,
                                   t.value,
                                   t.slope,
                                   t.curvature};
                           if (!is_smooth()) smooth(u, row);
                           visit(row, block.sums);
                         });
    });
  }

  Numbers multipliers;
  double stiffness = 0;  // At zero, the slopes are the multipliers.

 private:
  void smooth(Lanes u, Row& row) const {
    const Kinks<double> given = kinks();
    const Kinks<Lanes> profile{broadcast(given.left), broadcast(given.right), broadcast(given.low),
                               broadcast(given.high)};
    const Lanes multiplier = multipliers.lanes()[row.place];
    const Lanes s = row.slope = profile.slope(u, multiplier, broadcast(stiffness));
    const Mask is_flat = (s == 0) & (profile.left < profile.right);
    row.curvature =
        (s > profile.low) & (s < profile.high) & ~is_flat ? broadcast(stiffness) : kZero;
    row.minorant = s * u - profile.conjugate(s);
    row.smoothed =
        row.minorant - ratio((s - multiplier) * (s - multiplier), broadcast(2 * stiffness));
  }

  const Problem& rows_;
};

}  // namespace jaxerm::wide
