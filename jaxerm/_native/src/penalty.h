// The regularizer r of one problem in each lane, for x = (θ, b) output by output.
//
// A ball acts through its multiplier ν, which a solver finds: as the penalty ν‖θ‖₁ or ν‖θ‖²/2.
#pragma once

#include "design.h"

namespace jaxerm {

// A gradient of the loss at which a point would be optimal.
struct OptimalGradient {
  Vector value;
  Vector slack;  // How far each entry could move, and the point still be optimal.
};

class Penalty {
 public:
  void load(const Design& design, const Members& members) {
    const Call& call = design.call();
    const Index columns = design.columns();
    const Index size = columns * call.settings().outputs;
    const Tables factors = call.of(kFactors, members, 1);
    const Tables l1s = call.of(kL1, members);
    const Tables l2s = call.of(kL2, members);
    const Tables lowers = call.of(kLower, members, -kInfinity);
    const Tables uppers = call.of(kUpper, members, kInfinity);
    ball = call.settings().ball;
    radius = call.of(kRadius, members, kInfinity)(0, 0);
    multiplier = kZero;
    has_pieces = call.has(kL1) || call.has(kLower) || call.has(kUpper) || ball == Ball::kL1;
    l1 = l2 = in_ball = Vector(size);
    lower.assign(size, -kInfinite);
    upper.assign(size, kInfinite);
    is_fixed.assign(size, kNone);
    for (Index j = 0; j < design.features(); ++j) {
      const Lanes factor = factors(0, j);
      const Mask is_held = (factor == kInfinity) | (radius == 0);
      for (Index t = j; t < size; t += columns) {
        l1[t] = is_held ? kZero : l1s(0, j) * factor;
        l2[t] = is_held ? kZero : l2s(0, j) * factor;
        lower[t] = is_held ? kZero : lowers(0, j);
        upper[t] = is_held ? kZero : uppers(0, j);
        is_fixed[t] = lower[t] == upper[t];
        in_ball[t] = indicator(is_finite(radius) & ~is_held);
      }
    }
    radius = radius == 0 ? kInfinite : radius;
    release_ball(kNone, design);
    if (call.has(kGroups)) load_groups(call.of(kGroups, members[0]), design);
  }

  [[nodiscard]] Index size() const { return std::ssize(l1); }
  [[nodiscard]] Mask costs_nothing(Index t) const {
    return (l1[t] == 0) & (l2[t] == 0) & (in_ball[t] == 0);
  }
  [[nodiscard]] Mask is_free(Index t) const {
    return costs_nothing(t) & (lower[t] == -kInfinity) & (upper[t] == kInfinity);
  }

  // Marks the lanes in which some coefficient can grow for ever at no cost.
  [[nodiscard]] Mask has_costless_feature(const Design& design) const {
    Mask found = kNone;
    for (Index j = 0; j < design.features(); ++j) {
      found |= costs_nothing(j) & ~is_finite(upper[j] - lower[j]);
    }
    return found;
  }

  // Whether an ℓ2 strength, or the multiplier of an ℓ2 ball, holds every feature in all lanes.
  [[nodiscard]] bool has_ridge(const Design& design) const {
    Mask found = kAll;
    for (Index j = 0; j < design.features(); ++j) found &= (l2[j] > 0) | (in_ball[j] > 0);
    return ball != Ball::kL1 && !any(~found);
  }

  void set_multiplier(Lanes value) {
    multiplier = is_finite(radius) ? value : kZero;
    for (Index t = 0; t < size(); ++t) (ball == Ball::kL1 ? l1 : l2)[t] = multiplier * in_ball[t];
  }

  // Does away with the ball in some lanes.
  void release_ball(Mask lanes, const Design& design) {
    radius = lanes ? kInfinite : radius;
    for (Lanes& entry : in_ball) entry = lanes ? kZero : entry;
    if (ball != Ball::kNone) set_multiplier(multiplier);
    // The softmax is blind to what the classes have in common, so the last need not move.
    if (design.call().settings().loss != LossKind::kSoftmax) return;
    for (Index t = size() - design.columns(); t < size(); ++t) is_fixed[t] |= is_free(t);
  }

  // Marks the entries that are fixed, at a kink or at a bound.
  [[nodiscard]] Masks is_held(ConstSpan x) const {
    Masks held = is_fixed;
    const Vector length = lengths(x);
    for (Index t = 0; t < size() && has_pieces; ++t) {
      held[t] |= ((l1[t] > 0) & (length[t] == 0)) | (x[t] <= lower[t]) | (x[t] >= upper[t]);
    }
    return held;
  }

  // The norm that the ball limits.
  [[nodiscard]] Lanes norm(ConstSpan x) const {
    Lanes total = kZero;
    for (Index t = 0; t < size(); ++t) {
      total += in_ball[t] * (ball == Ball::kL1 ? abs(x[t]) : x[t] * x[t]);
    }
    return ball == Ball::kL1 ? total : sqrt(total);
  }

  void clip_to_bounds(Span x) const {
    for (Index t = 0; t < size(); ++t) x[t] = clip(x[t], lower[t], upper[t]);
  }

  // Pulls x within the bounds, and inside the ball by this share of its radius.
  void retract(Span x, double margin = 0) const {
    clip_to_bounds(x);
    if (ball == Ball::kNone) return;
    const Lanes factor = min(radius * (1 - margin) / norm(x), kOne);
    for (Index t = 0; t < size(); ++t) x[t] = in_ball[t] > 0 ? factor * x[t] : x[t];
  }

  // Returns |x|, or for each entry the norm of its group.
  [[nodiscard]] Vector lengths(ConstSpan x) const {
    Vector result(size());
    std::ranges::transform(x, result.begin(), [](Lanes a) { return abs(a); });
    for (const std::vector<Index>& group : groups) {
      Lanes squares = kZero;
      for (const Index t : group) squares += x[t] * x[t];
      for (const Lanes length = sqrt(squares); const Index t : group) result[t] = length;
    }
    return result;
  }

  [[nodiscard]] Lanes value(ConstSpan x) const {
    Lanes total = kZero;
    if (ball != Ball::kNone) return total;
    const Vector length = has_pieces ? lengths(x) : Vector();
    for (Index t = 0; t < size(); ++t) {
      total += l2[t] * x[t] * x[t] / 2;
      if (has_pieces) total += l1[t] * (groups.empty() ? length[t] : x[t] * ratio(x[t], length[t]));
    }
    return total;
  }

  // Returns r(z) - r(x) for feasible points, with no cancellation where they are close.
  [[nodiscard]] Lanes change(ConstSpan x, ConstSpan z) const {
    Lanes total = kZero;
    if (ball != Ball::kNone) return total;
    for (Index t = 0; t < size(); ++t) {
      total += l2[t] * (z[t] - x[t]) * (z[t] + x[t]) / 2;
      if (groups.empty()) total += l1[t] * (abs(z[t]) - abs(x[t]));
    }
    if (groups.empty()) return total;
    const Vector before = lengths(x);
    const Vector after = lengths(z);
    for (Index t = 0; t < size(); ++t) {
      total += l1[t] * (z[t] - x[t]) * ratio(z[t] + x[t], before[t] + after[t]);
    }
    return total;
  }

  // Returns the gradient of the piece in force at x, the multiplier's term included.
  [[nodiscard]] Vector gradient(ConstSpan x) const {
    Vector result = lengths(x);
    for (Index t = 0; t < size(); ++t) {
      result[t] = l2[t] * x[t] + (has_pieces ? l1[t] * ratio(x[t], result[t]) : kZero);
    }
    return result;
  }

  // Returns vectors v for which Σ vvᵀ is the Hessian of the groups' terms. For a group of direction
  // u that is (I - uuᵀ) l1/‖θ‖, and I - uuᵀ is its own root.
  [[nodiscard]] std::vector<Vector> group_curvature(ConstSpan x) const {
    std::vector<Vector> terms;
    const Vector length = groups.empty() ? Vector() : lengths(x);
    for (const std::vector<Index>& group : groups) {
      const Lanes inverse = ratio(kOne, length[group[0]]);
      const Lanes root = sqrt(l1[group[0]] * inverse);
      if (group.size() == 1 || !any(root > 0)) continue;
      for (const Index s : group) {
        Vector& v = terms.emplace_back(size());
        for (const Index t : group) v[t] = -root * (x[s] * inverse) * (x[t] * inverse);
        v[s] += root;
      }
    }
    return terms;
  }

  // Returns minus the subgradient at x that is nearest to -g.
  [[nodiscard]] OptimalGradient optimal_gradient(ConstSpan x, ConstSpan g) const {
    OptimalGradient optimal{gradient(x), Vector(size())};
    const Vector length = lengths(x);
    Vector unabsorbed(size());  // The part of g that no bound takes up.
    for (Index t = 0; t < size(); ++t) {
      const Lanes smooth = -optimal.value[t];
      const Lanes kink = length[t] == 0 ? l1[t] : kZero;
      const Lanes low = x[t] >= upper[t] ? -kInfinite : smooth - kink;
      const Lanes high = x[t] <= lower[t] ? kInfinite : smooth + kink;
      optimal.value[t] = clip(g[t], low, high);
      optimal.slack[t] = max(min(g[t] - low, high - g[t]), kZero);
      unabsorbed[t] = is_finite(g[t] > 0 ? high : low) ? g[t] : kZero;
    }
    const Vector pull = groups.empty() ? Vector() : lengths(unabsorbed);
    for (Index t = 0; t < std::ssize(pull); ++t) {
      const Mask is_zero = (length[t] == 0) & (l1[t] > 0);
      const Lanes spare = max(l1[t] - pull[t], kZero);
      optimal.value[t] =
          is_zero ? g[t] - unabsorbed[t] * max(1 - l1[t] / pull[t], kZero) : optimal.value[t];
      optimal.slack[t] = is_zero ? spare + abs(g[t] - unabsorbed[t]) : optimal.slack[t];
    }
    return optimal;
  }

  Vector l1, l2, lower, upper;
  Vector in_ball;  // 1 for the entries that a finite radius limits.
  // Marks the entries that stay where they are: by their bounds, or because others can do as much.
  Masks is_fixed;
  std::vector<std::vector<Index>> groups;  // Empty if each entry stands alone.
  bool has_pieces = false;                 // Whether r may have kinks or bounds.
  Ball ball = Ball::kNone;
  Lanes radius{}, multiplier{};

 private:
  void load_groups(const Table& labels, const Design& design) {
    groups.assign(design.features(), {});
    for (Index j = 0; j < design.features(); ++j) {
      for (Index t = j; t < size(); t += design.columns()) {
        groups[labels.integer(j, design.features())].push_back(t);
      }
    }
    std::erase_if(groups, [](const std::vector<Index>& group) { return group.empty(); });
  }
};

}  // namespace jaxerm
