// A quadratic model of a smooth loss at x, with gradient g and a matrix H. Newton's step goes to
// the minimiser z of
//
//     g·(z - x) + (z - x)ᵀH(z - x)/2 + r(z).
#pragma once

#include "problem.h"

namespace jaxerm {

class Model {
 public:
  Model() = default;
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  // Call this when the rows have changed, or the point has jumped.
  virtual void forget() = 0;
  // Brings H up to date if that pays, given the steps that the present one would still need.
  // It may use single precision, as long as that resolves H.
  virtual void refresh(const Evaluation& at, double steps_left, Precision least) = 0;
  // Takes in how a step changed the gradient.
  virtual void learn(const Vector& /*step*/, const Vector& /*change*/) {}
  // Puts the model at x.
  virtual void expand(ConstSpan x, ConstSpan g) = 0;
  // Returns z in the open lanes, under the penalty's present strengths. An entry whose gradient
  // passes its l1 by a share of less than `tie` stays at zero.
  virtual Vector minimize(Lanes tie, Mask open) = 0;
  // Multiplies by the inverse of the whole Hessian, on the entries that moved freely in `minimize`.
  virtual void solve(Span v) const = 0;
  // Returns H times a step if the model is the loss itself, and otherwise nothing.
  [[nodiscard]] virtual Vector exact_change(ConstSpan /*step*/) const { return {}; }
  // How many steps in a row may gain nothing, before all hope is lost.
  [[nodiscard]] virtual double patience() const = 0;
};

// Returns the weighted curvatures for H. Where the loss is linear, a share of the secant's keeps
// H regular.
inline ConstSpan model_curvatures(Problem& problem) {
  const double share = problem.loss().has_no_minimum() ? 0 : 1.0 / 128;
  return problem.of_tangents([=](Lanes w, Lanes u, const Tangent& at) {
    return w * (at.curvature > 0 ? at.curvature
                                 : (at.room == 0 ? share * ratio(abs(at.slope), abs(u)) : kZero));
  });
}

// Returns z within a ball, to within a small share of its gain, and leaves the multiplier ν in the
// penalty. ν comes from Newton's method in a bracket. For an ℓ2 ball the equation is
// 1/‖z‖ = 1/radius (Moré and Sorensen, 1983). A cost below `negligible` does not count.
inline Vector minimize_in_ball(Model& model, Penalty& r, ConstSpan x, ConstSpan g, Lanes tie,
                               Lanes negligible, Mask open) {
  constexpr Index kMostTrials = 100;
  constexpr double kShare = 0x1p-10;
  const Lanes capacity = r.ball == Ball::kL1 ? r.radius : r.radius * r.radius;
  Lanes pull = kZero;  // The multiplier of a model with no curvature.
  Lanes logs = kZero;
  Lanes count = kZero;
  for (Index t = 0; t < r.size(); ++t) {
    const Lanes size = r.in_ball[t] * abs(g[t]);
    pull = max(size, pull);
    if (r.ball != Ball::kL1) continue;
    logs += size > 0 ? log(size) : kZero;
    count += indicator(size > 0);
  }
  // An ℓ1 term far below the gradient's usual entry is lost in its rounding.
  const Lanes least = count > 0 ? 0x1p-24 * exp(logs / count).value : kZero;
  pull = r.ball == Ball::kL1 ? pull / 2 : r.norm(g) / r.radius;
  Lanes multiplier = r.multiplier > 0 ? max(r.multiplier, least) : max(pull, negligible / capacity);
  Lanes low = kZero;
  Lanes high = kInfinite;
  Vector outside(r.size());  // z at `low`,
  Vector inside(r.size());   // and at `high`.
  Mask is_mixed = kNone;
  for (Index trial = 0;; ++trial) {
    r.set_multiplier(multiplier);
    Vector z = model.minimize(tie, open);
    Vector normal = z;
    add_multiple(-kOne, x, normal);
    const Lanes gain = max(-dot(g, normal), kZero);
    const Lanes stride = min(r.norm(normal) / r.radius, kOne);
    const Lanes size = r.norm(z);
    const Lanes excess = size / r.radius - 1;
    low = excess > 0 ? multiplier : low;
    high = excess > 0 ? high : multiplier;
    const Mask is_close = (multiplier * capacity * abs(excess) <= kShare * gain + negligible) &
                          (excess <= 0x1p-46 + kShare * stride * stride);
    assign(open & (excess > 0), z, outside);
    assign(open & (excess <= 0), z, inside);
    is_mixed |= open & ~is_close & (low > 0) & (high - low <= kShare * kShare * low);
    open &= is_finite(r.radius + excess) & ~is_close & ~is_mixed & (high > least);
    if (!any(open) || trial == kMostTrials) {
      // Where the model is singular ‖z‖ jumps with ν, and the answer lies between the two ends.
      const Lanes share = (r.radius - r.norm(inside)) / (r.norm(outside) - r.norm(inside));
      for (Index t = 0; t < r.size(); ++t) {
        z[t] = is_mixed ? inside[t] + share * (outside[t] - inside[t]) : z[t];
      }
      r.retract(z);
      return z;
    }
    for (Index t = 0; t < r.size(); ++t) {
      normal[t] = r.in_ball[t] * (r.ball == Ball::kL1 ? sign(z[t]) : z[t] / size);
    }
    Vector solved = normal;
    model.solve(solved);
    const Lanes rise = excess * (r.ball == Ball::kL1 ? r.radius : kOne) / dot(normal, solved);
    // A sudden fall would fill an ℓ1 ball's support with entries that must leave one by one.
    const Lanes newton =
        clip(multiplier + rise, max(multiplier / (r.ball == Ball::kL1 ? 8 : 1024), least),
             1024 * multiplier);
    const Lanes middle = low > 0 ? (high < kInfinity ? sqrt(low * high) : 16 * low) : high / 8;
    const Mask is_bracketed = (low > 0) & (trial % 8 == 7 ? kAll : kNone);
    const Mask is_usable = ~is_bracketed & (newton > low) & (newton < high);
    multiplier = open ? (is_usable ? newton : middle) : multiplier;
  }
}

}  // namespace jaxerm
