// The regularizer r of one member, as a sum over groups of entries of x.
//
// Without `GroupL1Penalty` each entry is a group. A solver works on a penalty at some `level`: the
// ℓ1 strengths, or failing those the ℓ2 strengths, are multiplied by it. A ball becomes the penalty
// level·‖θ‖₁ or level·‖θ‖²/2.
#pragma once

#include "../fenchel.h"
#include "columns.h"

namespace jaxerm::wide {

// The entries of x from `first` up to `end`.
struct Group {
  Index first, end;

  [[nodiscard]] bool is_single() const { return end == first + 1; }
  [[nodiscard]] double norm(const Numbers& v) const {
    if (is_single()) return std::abs(v[first]);
    double squares = 0;
    for (Index t = first; t < end; ++t) squares += v[t] * v[t];
    return std::sqrt(squares);
  }
};

// In rising order.
using Groups = std::vector<Group>;

// A gradient of the loss. Each entry is known to within `error` times the norm of its column. A
// bound charges a positive error at its worst, and forgives a negative one where it costs most.
struct Gradient {
  const Numbers& value;
  double error;
};

class Regularizer {
 public:
  using Terms = EntryPenalty<double>;
  // A zero whose gradient is below this share of its ℓ1 strength is far from entering.
  static constexpr double kNear = 0.75;

  Regularizer(const Call& call, const Columns& A, Index member)
      : call_(call),
        A_(A),
        ball_(call.settings().ball),
        selects_(call.has(kL1) || ball_ == Ball::kL1) {
    const Index outputs = A.outputs();
    const Table labels = call.table(kGroups, member);
    const auto label = [&](Index t) {
      return labels.integer(A.feature(t / outputs), call.features());
    };
    for (Index t = 0; t < A.entries(); ++t) {
      const bool joins = call.has(kGroups) && t > A.intercepts() && label(t) == label(t - 1);
      if (!joins) groups_.push_back({t, t});
      ++groups_.back().end;
    }
  }

  void load(Index member) {
    const Table factors = call_.table(kFactors, member, 1);
    const Table l1 = call_.table(kL1, member, ball_ == Ball::kL1 ? 1 : 0);
    const Table l2 = call_.table(kL2, member, ball_ == Ball::kL2 ? 1 : 0);
    const Table lower = call_.table(kLower, member, -kInfinity);
    const Table upper = call_.table(kUpper, member, kInfinity);
    radius_ = call_.table(kRadius, member, kInfinity)(0, 0);
    const auto of_feature = [&](Index j) {
      const double factor = factors(0, j);
      if (factor == kInfinity || radius_ == 0) return Terms{0, 0, 0, 0};
      return Terms{l1(0, j) * factor, l2(0, j) * factor, lower(0, j), upper(0, j)};
    };
    is_uniform_ = std::ranges::all_of(std::array{factors, l1, l2, lower, upper},
                                      [](const Table& table) { return table.column_stride == 0; });
    terms_.assign(1, of_feature(0));
    const auto threshold = [](const Terms& r) {
      return r.lower <= 0 && r.upper >= 0 ? kNear * r.l1 : 0;
    };
    thresholds_.grow(A_.entries());
    std::ranges::fill(thresholds_.lanes(), broadcast(threshold(terms_[0])));
    for (Index t = 0; t < A_.intercepts(); ++t) thresholds_[t] = 0;
    if (is_uniform_) return;
    terms_.resize(A_.entries());
    for (Index t = A_.intercepts(); t < A_.entries(); ++t) {
      terms_[t] = of_feature(A_.feature(t / A_.outputs()));
      thresholds_[t] = threshold(terms_[t]);
    }
  }

  [[nodiscard]] const Groups& groups() const { return groups_; }
  [[nodiscard]] bool is_ball() const { return ball_ != Ball::kNone && radius_ > 0; }
  [[nodiscard]] double radius() const { return radius_; }
  // Whether it has ℓ1 terms.
  [[nodiscard]] bool selects() const { return selects_; }
  // Whether it may have kinks or bounds.
  [[nodiscard]] bool has_pieces() const {
    return selects() || call_.has(kLower) || call_.has(kUpper) || call_.has(kFactors) ||
           radius_ == 0;
  }
  // Returns λ if r is λ‖θ‖²/2, and otherwise 0.
  [[nodiscard]] double plain_ridge() const {
    const bool is_plain = is_uniform_ && ball_ == Ball::kNone && !has_pieces();
    return is_plain ? terms_[0].l2 : 0;
  }

  [[nodiscard]] Terms of(Index t, double level) const {
    if (t < A_.intercepts()) return {0, 0, -kInfinity, kInfinity};
    Terms terms = terms_[is_uniform_ ? 0 : t];
    (selects_ ? terms.l1 : terms.l2) *= level;
    return terms;
  }

  // Returns the groups, less some zeros that are far from entering and so add nothing to any gap.
  // The result lasts until the next call.
  [[nodiscard]] const Groups& near(const Numbers& x, const Gradient& g, double level) const {
    if (!selects() || call_.has(kGroups)) return groups_;
    near_.clear();
    for (Index v = 0; v < std::ssize(x.lanes()); ++v) {
      const Lanes size = abs(g.value.lanes()[v]) + std::max(g.error, 0.0) * A_.norms().lanes()[v];
      const Mask is_far = (x.lanes()[v] == 0) & (size < level * thresholds_.lanes()[v]);
      for (unsigned bits = bits_of(~is_far); bits != 0; bits &= bits - 1) {
        const Index t = v * kLanes + std::countr_zero(bits);
        if (t < A_.entries()) near_.push_back({t, t + 1});
      }
    }
    return near_;
  }

  [[nodiscard]] double value(const Numbers& x, double level) const {
    if (is_uniform_ && !call_.has(kGroups)) {
      Numbers theta = x;
      for (Index t = 0; t < A_.intercepts(); ++t) theta[t] = 0;
      const Terms r = of(A_.intercepts(), level);
      Lanes sums = kZero;
      for (const Lanes entry : theta.lanes()) sums += (r.l1 + r.l2 / 2 * abs(entry)) * abs(entry);
      return sum_of_lanes(sums);
    }
    double total = 0;
    for (const Group& group : groups_) {
      const double length = group.norm(x);
      if (length == 0) continue;
      const Terms r = of(group.first, level);
      total += (r.l1 + r.l2 * length / 2) * length;
    }
    return total;
  }

  // The user's penalty, which is zero for a ball.
  [[nodiscard]] double own_value(const Numbers& x) const { return is_ball() ? 0 : value(x, 1); }
  // The norm that the ball limits.
  [[nodiscard]] double norm(const Numbers& x) const {
    return ball_ == Ball::kL1 ? value(x, 1) : std::sqrt(2 * value(x, 1));
  }

  // Returns how hard the loss and the ℓ2 term pull on a group, wherever no bound takes that up. The
  // group leaves zero if this exceeds its ℓ1 strength.
  [[nodiscard]] static double pull(const Group& group, const Terms& r, const Numbers& x,
                                   const Numbers& g) {
    if (!group.is_single()) return r.lower < r.upper ? group.norm(g) : 0;
    const Index t = group.first;
    const double slope = g[t] + r.l2 * x[t];
    return std::max(x[t] > r.lower ? slope : 0, x[t] < r.upper ? -slope : 0);
  }

  // Returns the least level at which none of the groups is pulled harder than by its ℓ1 strength.
  [[nodiscard]] double balanced_level(const Groups& groups, const Numbers& x,
                                      const Numbers& g) const {
    double level = 0;
    for (const Group& group : groups) {
      const Terms r = of(group.first, 1);
      const double force = pull(group, r, x, g);
      if (r.l1 > 0 && force > level * r.l1) level = force / r.l1;
    }
    return level;
  }

  // Returns the shortfall of fenchel.h for the penalty on some groups, given the minorant at x.

  [[nodiscard]] double shortfall(const Groups& groups, const Numbers& x, const Gradient& g,
                                 double minorant, double level) const {
    double needed = 1;  // The largest c that keeps the conjugate finite,
    double within = 1;  // and that which brings the gradient within all ℓ1 strengths.
    for (const Group& group : groups) {
      const Terms r = of(group.first, level);
      if (group.first < A_.intercepts() || (r.l2 > 0 && r.l1 == 0)) continue;
      const double allowed = r.l1 * (1 - (16 + group.end - group.first) * kEpsilon);
      const double far = reach(group, r, g);
      if (far * within > allowed) within = allowed / far;
      if (far * needed > allowed && r.l2 == 0) needed = allowed / far;
    }
    const auto total = [&](double c) {
      double sum = (1 - c) * minorant;
      for (const Group& group : groups) {
        if (group.first >= A_.intercepts()) sum += gap_of(group, of(group.first, level), x, g, c);
      }
      return sum;
    };
    return within < needed ? std::min(total(needed), total(within)) : total(needed);
  }

  // Returns the norm that is dual to the ball's, with the error added to each entry.
  [[nodiscard]] double dual_norm(const Gradient& g) const {
    double largest = 0;
    double squares = 0;
    for (Index t = A_.intercepts(); t < A_.entries(); ++t) {
      const double size = std::max(std::abs(g.value[t]) + g.error * A_.norm(t), 0.0);
      largest = std::max(largest, size);
      squares += size * size;
    }
    if (std::isnan(squares)) return kInfinity;
    return ball_ == Ball::kL1 ? largest : std::sqrt(squares) + 1e-150;
  }

 private:
  // The largest size of -g toward a side with no bound to pay for it.
  [[nodiscard]] double reach(const Group& group, const Terms& r, const Gradient& g) const {
    if (group.is_single()) {
      const double slope = g.value[group.first];
      return std::max(r.upper == kInfinity ? -slope : -kInfinity,
                      r.lower == -kInfinity ? slope : -kInfinity) +
             g.error * A_.norm(group.first);
    }
    return r.lower < r.upper ? group.norm(g.value) + g.error * group.norm(A_.norms()) : 0;
  }

  // Returns r(x) + r*(-cg) + cg·x for one group.
  [[nodiscard]] double gap_of(const Group& group, const Terms& r, const Numbers& x,
                              const Gradient& g, double c) const {
    if (!group.is_single()) {
      double gap = r.l1 * group.norm(x);
      for (Index t = group.first; t < group.end; ++t) {
        gap += c * (g.value[t] * x[t] + g.error * A_.norm(t) * std::abs(x[t]));
      }
      return std::max(gap, 0.0);
    }
    const Index t = group.first;
    const double v = -c * g.value[t];
    const double error = c * g.error * A_.norm(t);
    if (r.l1 == 0 && r.l2 > 0 && r.lower == -kInfinity && r.upper == kInfinity) {
      const double miss = std::max(std::abs(r.l2 * x[t] - v) + error, 0.0);
      return miss * (miss / r.l2) / 2;
    }
    if (x[t] == 0 && std::abs(v) + error <= r.l1 && r.lower <= 0 && r.upper >= 0) return 0;
    if (error > 0) {  // The last term keeps a NaN.
      return std::max(entry_gap(r, x[t], v - error), entry_gap(r, x[t], v + error)) + 0 * v;
    }
    const double optimal = r.l2 * x[t] + r.l1 * (x[t] != 0 ? sign(x[t]) : sign(v));
    return entry_gap(r, x[t], clip(optimal, v + error, v - error)) + 0 * v;
  }

  const Call& call_;
  const Columns& A_;
  Ball ball_;
  bool selects_;
  double radius_ = kInfinity;
  Groups groups_;
  mutable Groups near_;
  Numbers thresholds_;  // Of the gradient at level 1, below which a zero is far from entering.
  bool is_uniform_ = true;
  std::vector<Terms> terms_;  // At level 1. There is one for each entry, or one for all.
};

}  // namespace jaxerm::wide
