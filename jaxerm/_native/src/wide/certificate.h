// The proof for a wide problem: a lower bound on the optimum, and the objective of the rounded x.
//
// The tangents at the solver's scores add up to a minorant m(z) = constant + g·z of the mean loss,
// whether or not those scores are exactly Ax. From m, fenchel.h has a bound. An intercept needs a
// gradient of exactly zero, and the solver leaves only rounding there. To remove that,
//
//   - the tangents of the heavier sign are scaled by 1 - τ, where τ is the relative imbalance;
//   - for the softmax, every row's probabilities p become (1 - τ)p + τq, for the one q that gives
//     the classes their frequencies. It exists if τ is the largest relative error in a frequency.
//
// Neither is carried out. Their effects on m are bounded, and charged along with the rounding.
#pragma once

#include "objective.h"

namespace jaxerm::wide {

// Returns what the bound of the user's problem falls short of m(x) + r(x) by.
inline double own_shortfall(const Objective& f, const Gradient& g, double minorant) {
  if (!f.r.is_ball()) return f.r.shortfall(f.r.near(f.x, g, 1), f.x, g, minorant, 1);
  const double rounding = g.error > 0 ? static_cast<double>(f.A.entries() + 16) * kEpsilon : 0;
  double along = 0;
  for (Index t = f.A.intercepts(); t < f.A.entries(); ++t) {
    along += f.gradient[t] * f.x[t] + std::max(g.error, 0.0) * f.A.norm(t) * std::abs(f.x[t]);
  }
  const double support = f.r.radius() * f.r.dual_norm(g);
  return support + along + rounding * (support + std::abs(along));
}

// Returns τ for the present slopes, whose sums have this relative error.
inline double imbalance(const Objective& f, double error) {
  if (f.A.intercepts() == 0) return 0;
  enum : Index { kRising, kFalling, kFrequency, kCount };
  const Problem& rows = f.loss.rows();
  const Vector sums = rows.over_rows(kCount * rows.outputs(), [&](const Block& block) {
    rows.for_entries(block, [&](Index k, Index i, Lanes&) {
      const Lanes slope = f.at.slopes.lanes()[rows.place(k, i)];
      block.sums[kCount * k + kRising] += max(kZero, slope);
      block.sums[kCount * k + kFalling] += max(kZero, -slope);
      block.sums[kCount * k + kFrequency] += rows.escape(k, i) > 0 ? rows.weights(0, i) : kZero;
    });
  });
  double largest = 0;
  for (Index k = 0; k < rows.outputs(); ++k) {
    const double rising = sums[kCount * k + kRising][0];
    const double falling = sums[kCount * k + kFalling][0];
    const double whole =
        rows.loss().is_softmax() ? sums[kCount * k + kFrequency][0] : std::max(rising, falling);
    const double excess = std::abs(rising - falling) + error * (rising + falling);
    if (excess != 0) largest = std::max(excess / whole * (1 + 2 * error), largest);
  }
  return largest;
}

// Returns a lower bound on the optimum. The whole gradient must be up to date.
inline double proved_bound(const Objective& f) {
  enum : Index { kAlong, kSizes, kOffsets, kCount };
  const Problem& rows = f.loss.rows();
  const Vector sums = f.loss.for_rows(f.at, kCount, [&](const LossTerm::Row& row, Span own) {
    const Lanes score = row.weight > 0 ? f.at.values.lanes()[row.place] : kZero;
    const Lanes slope = f.at.slopes.lanes()[row.place];
    own[kAlong] += slope * score;
    own[kSizes] += row.weight * abs(row.minorant) +
                   abs(slope) * (abs(score) + abs(row.shift) + rows.hidden_size);
    own[kOffsets] += row.weight * abs(row.shift);
  });
  const bool is_softmax = rows.loss().is_softmax();
  const double tau = imbalance(f, f.sum_error());
  if (!(tau < 1)) return 0;
  const double mixed = is_softmax ? tau : 0;
  const double relative = f.sum_error() + tau;
  const Gradient g{f.gradient, relative * f.at.slope_norm + mixed * rows.weight_norm[0]};
  const double rounding = static_cast<double>(f.A.entries() + 16) * kEpsilon;
  double minorant = f.at.minorant - sums[kAlong][0];
  double error = relative * sums[kSizes][0] + mixed * sums[kOffsets][0];
  for (Index t = f.A.intercepts(); t < f.A.entries(); ++t) {
    minorant += f.gradient[t] * f.x[t];
    error += (g.error * f.A.norm(t) + rounding * std::abs(f.gradient[t])) * std::abs(f.x[t]);
  }
  minorant -= error;
  const double penalty = f.r.own_value(f.x);
  const double missing = own_shortfall(f, g, minorant);
  const double bound =
      minorant + penalty - missing - rounding * (std::abs(minorant) + penalty + std::abs(missing));
  return bound > 0 ? bound : 0;  // No loss is negative, so zero is a bound. It also replaces a NaN.
}

// Bounds how far the true loss at x can be above the one that `score` has just put in `at`.
inline double loss_error(const Objective& f, const Numbers& x, const Scores& at) {
  const Problem& rows = f.loss.rows();
  double size = 0;
  for (Index t = 0; t < f.A.entries(); ++t) size += x[t] != 0 ? f.A.norm(t) * std::abs(x[t]) : 0;
  const double units = static_cast<double>(f.A.longest_row() + 16) * kEpsilon / 2;
  const double own_units = 8 * kEpsilon;  // Those of the shift and of the profile.
  const bool is_smooth = f.loss.is_smooth();
  const double steepest = is_smooth ? 0 : f.loss.steepest();
  const double shifts = f.loss.for_rows(at, 1, [&](const LossTerm::Row& row, Span own) {
    own[0] +=
        row.weight * max(abs(row.slope), broadcast(steepest)) * (abs(row.shift) + rows.hidden_size);
  })[0][0];
  const double slope_norm = is_smooth ? at.slope_norm : steepest * rows.weight_norm[0];
  const Lanes change = units * size + own_units * rows.shift_norm;
  return slope_norm * units * size + own_units * shifts +
         curved(rows, broadcast(at.curvature_norm), change)[0];
}

}  // namespace jaxerm::wide
