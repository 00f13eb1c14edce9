// The regularizer's part of the gap.
//
// Let m be an affine function below the mean loss, with gradient g. No loss is negative, so cm is
// below it too, for any c in [0, 1]. Adding r and minimising bounds the optimum from below:
//
//     min F >= m(x) + r(x) - [(1 - c) m(x) + r(x) + r*(-cg) + cg·x].
//
// The bracket is the shortfall. c is the largest that keeps the conjugate r* finite.
#pragma once

#include "penalty.h"

namespace jaxerm {

// A gradient that is known to within these errors.
struct UncertainGradient {
  Vector value, errors;
};

// The penalty l1|x| + l2x²/2 of one entry, within its bounds.
template <class Number>
struct EntryPenalty {
  Number l1, l2, lower, upper;
};

// Returns r(x) + r*(v) - vx for one entry, as a sum of terms that are not negative.
template <class Number>
Number entry_gap(const EntryPenalty<Number>& r, Number x, Number v) {
  const Number within = clip(v, -r.l1, r.l1);
  const Number unbounded = v == within ? Number{} : (v - within) / r.l2;
  const Number best = clip(unbounded, r.lower, r.upper);
  const Number slope = best == 0 ? within : r.l1 * sign(best);
  const Number normal = best == unbounded ? Number{} : v - slope - r.l2 * best;
  return (r.l2 > 0 ? r.l2 * (x - best) * (x - best) / 2 : Number{}) + (r.l1 * abs(x) - slope * x) +
         normal * (best - x);
}

// Returns r*(-g) + g·x for a ball, whose radius is taken to be larger by the share `rounding`.
inline Lanes ball_gap(const Penalty& r, ConstSpan x, const UncertainGradient& g, double rounding) {
  const Lanes radius = r.radius * (1 + rounding);
  Lanes largest = kZero;
  Lanes squares = kZero;
  Lanes along = kZero;
  for (Index t = 0; t < r.size(); ++t) {
    const Lanes size = r.in_ball[t] * (abs(g.value[t]) + g.errors[t]);
    largest = max(largest, size);
    squares += size * size;
    along += r.in_ball[t] * (g.value[t] * x[t] + g.errors[t] * abs(x[t]));
  }
  if (r.ball == Ball::kL1) return radius * largest + along;
  // With the multiplier ν, the errors cost only to second order where the ball binds.
  const Lanes nu = sqrt(squares) / radius + 1e-150;
  Lanes misses = kZero;
  for (Index t = 0; t < r.size(); ++t) {
    const Lanes miss = r.in_ball[t] * (abs(g.value[t] + nu * x[t]) + g.errors[t]);
    misses += miss * (miss / nu);
  }
  const Lanes norm = r.norm(x);
  return (misses + nu * (radius - norm) * (radius + norm)) / 2;
}

// A bound that holds takes up, at no cost, whatever presses on it beyond its group's own slope.
// This leaves in g the rest, for which the groups' norms must pay.
inline void absorb_in_bounds(const Penalty& r, ConstSpan x, UncertainGradient& g) {
  const Vector slopes = r.gradient(x);
  for (Index t = 0; t < r.size(); ++t) {
    const Lanes least = (x[t] >= r.upper[t]) | r.is_fixed[t] ? -slopes[t] : -kInfinite;
    const Lanes most = (x[t] <= r.lower[t]) | r.is_fixed[t] ? -slopes[t] : kInfinite;
    const Lanes low = clip(g.value[t] - g.errors[t], least, most);
    const Lanes high = clip(g.value[t] + g.errors[t], least, most);
    const Mask holds = is_finite(least) | is_finite(most);
    g.value[t] = holds ? (low + high) / 2 : g.value[t];
    g.errors[t] = holds ? (high - low) / 2 : g.errors[t];
  }
}

// Returns the shortfall at its worst over the gradients, given m(x).
inline Lanes shortfall(const Penalty& r, ConstSpan x, Lanes minorant, UncertainGradient g,
                       double rounding) {
  for (Index t = 0; t < r.size(); ++t) {
    g.value[t] = r.is_fixed[t] ? kZero : g.value[t];
    g.errors[t] = r.is_fixed[t] ? kZero : g.errors[t];
  }
  if (!r.groups.empty()) absorb_in_bounds(r, x, g);
  Lanes total = kZero;
  if (r.ball != Ball::kNone) total = is_finite(r.radius) ? ball_gap(r, x, g, rounding) : kZero;

  Vector reach(r.size());  // The largest size of -g toward a side with no bound to pay for it.
  for (Index t = 0; t < r.size(); ++t) {
    const Mask is_grouped = r.groups.empty() ? kNone : kAll;
    const Lanes up = is_grouped | (r.upper[t] == kInfinity) ? g.errors[t] - g.value[t] : kZero;
    const Lanes down = is_grouped | (r.lower[t] == -kInfinity) ? g.errors[t] + g.value[t] : kZero;
    reach[t] = (r.l2[t] > 0) | (r.in_ball[t] > 0) ? kZero : max(max(up, down), kZero);
  }
  reach = r.lengths(reach);
  Lanes c = kOne;
  for (Index t = 0; t < r.size(); ++t) {
    if (!any(reach[t] > 0)) continue;
    const Lanes allowed = r.l1[t] * (1 - rounding - 2 * kEpsilon);
    c = reach[t] > allowed ? min(c, allowed / reach[t]) : c;
  }
  total = c * total + (1 - c) * minorant + (r.groups.empty() ? kZero : r.value(x));
  for (Index t = 0; t < r.size(); ++t) {
    const Lanes v = -c * g.value[t];
    const Lanes error = c * g.errors[t];
    const EntryPenalty<Lanes> own{r.l1[t], r.l2[t], r.lower[t], r.upper[t]};
    const Lanes gap = r.groups.empty()
                          ? max(entry_gap(own, x[t], v - error), entry_gap(own, x[t], v + error))
                          : error * abs(x[t]) - v * x[t];
    total += r.in_ball[t] > 0 ? kZero : gap + 0 * error;  // A NaN must not be lost.
  }
  return total;
}

}  // namespace jaxerm
