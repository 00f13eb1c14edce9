// The regularizer's part of the interior-point method: its ℓ1 terms, or its ball.
//
// Each keeps primal and dual variables whose products go to zero with the rows'. Eliminating them
// adds a diagonal matrix and a term vvᵀ to the system in x.
#pragma once

#include "penalty.h"

namespace jaxerm {

// What a direction does to the complementary variables.
struct Reach {
  Lanes steepest;  // The reciprocal of the longest step that keeps them all feasible.
  Lanes square;    // The coefficient of length² in the sum of their products.
};

// A ridge needs no barrier, so this class also serves as it is.
class Barrier {
 public:
  explicit Barrier(Penalty& penalty) : r_(penalty) {}
  Barrier(const Barrier&) = delete;
  Barrier& operator=(const Barrier&) = delete;
  virtual ~Barrier() = default;

  // Starts with products of about μ. Returns their total weight.
  virtual Lanes start(ConstSpan /*x*/, Lanes /*mu*/) { return kZero; }
  // Adds to the system's matrix. Returns the sum of the products.
  virtual Lanes add_matrix(ConstSpan /*x*/, Span /*diagonal*/, std::vector<Vector>& /*terms*/) {
    return kZero;
  }
  // Adds to the right side for the products `target`, corrected by a share `trust` of the latest
  // direction's.
  virtual void add_descent(ConstSpan /*x*/, Lanes /*target*/, Lanes /*trust*/, Span /*descent*/) {}
  // Finds its own part of the direction, given that of x.
  virtual Reach follow(ConstSpan /*x*/, ConstSpan /*step*/) { return {kZero, kZero}; }
  virtual void move(Lanes /*length*/, Mask /*lanes*/) {}
  // Sets to zero the entries that tend there, given the relative size of the products.
  virtual bool prune(Span /*x*/, Lanes /*share*/) const { return false; }

 protected:
  Penalty& r_;
};

// Each θⱼ is above - below, and its slope α lies between -L and L. L is the strength, or the
// multiplier of an ℓ1 ball, whose constraint is Σ (above + below) + slack = radius.
class L1Barrier final : public Barrier {
 public:
  using Barrier::Barrier;

  Lanes start(ConstSpan x, Lanes mu) override {
    weight_ = 1 / static_cast<double>(r_.size());
    binds_ = r_.ball == Ball::kL1 ? is_finite(r_.radius) : kNone;
    slack_ = r_.radius / 2;
    if (r_.ball == Ball::kL1) r_.set_multiplier(4 * mu / r_.radius);
    entries_.resize(r_.size());
    Lanes total = indicator(binds_);
    for (Index t = 0; t < r_.size(); ++t) {
      Entry& e = entries_[t];
      e.is_used = r_.l1[t] > 0;
      e.over_low = e.under_high = e.is_used ? r_.l1[t] : kOne;
      e.above = max(x[t], kZero) + weight_ * mu / e.over_low;
      e.below = max(-x[t], kZero) + weight_ * mu / e.over_low;
      total += 2 * weight_ * indicator(e.is_used);
    }
    return total;
  }

  Lanes add_matrix(ConstSpan /*x*/, Span diagonal, std::vector<Vector>& terms) override {
    Lanes total = binds_ ? r_.multiplier * slack_ : kZero;
    give_ = slack_ / r_.multiplier;
    slack_step_ = multiplier_step_ = kZero;
    border_.resize(r_.size());
    for (Index t = 0; t < r_.size(); ++t) {
      Entry& e = entries_[t];
      const Lanes up = e.above / e.under_high;
      const Lanes down = e.below / e.over_low;
      e.curvature = e.is_used ? 1 / (up + down) : kZero;
      e.low_step = e.high_step = e.above_step = e.below_step = kZero;
      diagonal[t] += e.curvature;
      border_[t] = e.curvature * (up - down);
      give_ += 4 * up * down * e.curvature;
      total += e.is_used ? e.under_high * e.above + e.over_low * e.below : kZero;
    }
    if (any(binds_)) {
      add_multiple(binds_ ? 1 / sqrt(give_) : kZero, border_, terms.emplace_back(r_.size()));
    }
    return total;
  }

  void add_descent(ConstSpan x, Lanes target, Lanes trust, Span descent) override {
    slack_step_ = (target - trust * multiplier_step_ * slack_step_) / r_.multiplier;
    excess_ = slack_step_ - r_.radius;
    for (Index t = 0; t < r_.size(); ++t) {
      // Each step is first given the part that depends on neither the step in θ nor that in L.
      Entry& e = entries_[t];
      const Lanes above = (weight_ * target - trust * e.high_step * e.above_step) / e.under_high;
      const Lanes below = (weight_ * target - trust * e.low_step * e.below_step) / e.over_low;
      e.above_step = above - e.above;
      e.below_step = below - e.below;
      e.low_step = e.curvature * (x[t] - above + below);
      descent[t] -= e.is_used ? (e.over_low - e.under_high) / 2 + e.low_step : kZero;
      excess_ += e.is_used ? above + below + border_[t] * (x[t] - above + below) : kZero;
    }
    add_multiple(binds_ ? -excess_ / give_ : kZero, border_, descent);
  }

  Reach follow(ConstSpan /*x*/, ConstSpan step) override {
    multiplier_step_ = binds_ ? (excess_ + dot(border_, step)) / give_ : kZero;
    slack_step_ -= slack_ + slack_ / r_.multiplier * multiplier_step_;
    Reach reach{max(-slack_step_ / slack_, -multiplier_step_ / r_.multiplier),
                slack_step_ * multiplier_step_};
    reach = {binds_ ? reach.steepest : kZero, binds_ ? reach.square : kZero};
    for (Index t = 0; t < r_.size(); ++t) {
      Entry& e = entries_[t];
      // L - α and L + α each get a formula, since one of them may be far below L.
      const Lanes slope_step = e.low_step + e.curvature * step[t];
      const Lanes share = 2 * e.curvature * multiplier_step_;
      e.high_step = share * e.below / e.over_low - slope_step;
      e.low_step = share * e.above / e.under_high + slope_step;
      e.above_step -= e.above / e.under_high * e.high_step;
      e.below_step -= e.below / e.over_low * e.low_step;
      const Lanes steepest = -min(min(e.high_step / e.under_high, e.low_step / e.over_low),
                                  min(e.above_step / e.above, e.below_step / e.below));
      reach.steepest = max(e.is_used ? steepest : kZero, reach.steepest);
      reach.square += e.is_used ? e.high_step * e.above_step + e.low_step * e.below_step : kZero;
    }
    return reach;
  }

  void move(Lanes length, Mask lanes) override {
    const auto advance = [&](Mask moves, Lanes& value, Lanes step) {
      value = moves ? value + length * step : value;
    };
    for (Entry& e : entries_) {
      advance(lanes & e.is_used, e.over_low, e.low_step);
      advance(lanes & e.is_used, e.under_high, e.high_step);
      advance(lanes & e.is_used, e.above, e.above_step);
      advance(lanes & e.is_used, e.below, e.below_step);
    }
    advance(lanes & binds_, slack_, slack_step_);
    advance(lanes & binds_, r_.multiplier, multiplier_step_);
    if (r_.ball == Ball::kL1) r_.set_multiplier(r_.multiplier);
  }

  // At a zero the slope stays away from both ends of its range. In a ball that does not bind, the
  // whole range shrinks with the products, and no entry tends to zero.
  bool prune(Span x, Lanes share) const override {
    const Mask is_tight = ~binds_ | (slack_ < sqrt(share) * r_.radius);
    for (Index t = 0; t < r_.size(); ++t) {
      const Entry& e = entries_[t];
      const Lanes inside = min(e.over_low, e.under_high) / (e.over_low + e.under_high);
      x[t] = is_tight & e.is_used & (inside * inside > share) ? kZero : x[t];
    }
    return true;
  }

 private:
  struct Entry {
    Mask is_used;
    Lanes over_low, under_high;  // L + α and L - α.
    Lanes above, below, curvature;
    Lanes low_step, high_step, above_step, below_step;
  };

  std::vector<Entry> entries_;
  double weight_ = 0;  // Of each product. Together they weigh as much as the rows'.
  Mask binds_{};       // Whether there is a ball.
  Lanes slack_{}, slack_step_{}, multiplier_step_{};
  // The ball's equation is border · step - give · (step in L) + excess = 0.
  Vector border_;
  Lanes give_{}, excess_{};
};

// The ℓ2 ball as the second-order cone of s = (radius, θ), with a dual variable z in the same cone.
// The steps are scaled as by Nesterov and Todd (1997): W is such that Wz = W⁻¹s.
class ConeBarrier final : public Barrier {
 public:
  using Barrier::Barrier;

  Lanes start(ConstSpan /*x*/, Lanes mu) override {
    binds_ = is_finite(r_.radius);
    radius_ = binds_ ? r_.radius : kOne;
    z_ = {mu / radius_, Vector(r_.size())};
    return indicator(binds_);
  }

  Lanes add_matrix(ConstSpan x, Span diagonal, std::vector<Vector>& terms) override {
    s_ = within(radius_, x);
    const Lanes s_size = sqrt(determinant(s_));
    const Lanes z_size = sqrt(determinant(z_));
    const Lanes product = inner(s_, z_);
    const Lanes inverse = 1 / sqrt(2 + 2 * product / (s_size * z_size));
    w_ = {(s_.head / s_size + z_.head / z_size) * inverse, Vector(r_.size())};
    add_multiple(inverse / s_size, s_.tail, w_.tail);
    add_multiple(-inverse / z_size, z_.tail, w_.tail);
    unit_ = sqrt(s_size / z_size);
    s_step_ = z_step_ = {kZero, Vector(r_.size())};
    add_multiple(1 / (unit_ * unit_), r_.in_ball, diagonal);
    add_multiple(std::numbers::sqrt2 / unit_, w_.tail, terms.emplace_back(r_.size()));
    return binds_ ? product : kZero;
  }

  // With λ = Wz, the steps satisfy λ ∘ (W Δz + W⁻¹Δs) = target - λ ∘ λ - (the latest W Δz ∘ W⁻¹Δs).
  void add_descent(ConstSpan /*x*/, Lanes target, Lanes trust, Span descent) override {
    const Point lambda = scaled(z_, 1);
    const Point a = scaled(z_step_, 1);
    const Point b = scaled(s_step_, -1);
    Point right{target - trust * inner(a, b), Vector(r_.size())};
    add_multiple(-trust * a.head, b.tail, right.tail);
    add_multiple(-trust * b.head, a.tail, right.tail);
    right.head = (lambda.head * right.head - dot(lambda.tail, right.tail)) / determinant(lambda);
    for (Index t = 0; t < r_.size(); ++t) {
      right.tail[t] = (right.tail[t] - right.head * lambda.tail[t]) / lambda.head;
    }
    z_step_ = scaled(right, -1);  // For now it is z + Δz, but for the part that Δs makes.
    add_multiple(kOne, z_step_.tail, descent);
  }

  Reach follow(ConstSpan /*x*/, ConstSpan step) override {
    s_step_ = within(kZero, step);
    const Point pull = scaled(scaled(s_step_, -1), -1);
    z_step_.head -= z_.head + pull.head;
    for (Index t = 0; t < r_.size(); ++t) z_step_.tail[t] -= z_.tail[t] + pull.tail[t];
    const Lanes most = max(steepest(s_, s_step_), steepest(z_, z_step_));
    return {binds_ ? most : kZero, binds_ ? inner(s_step_, z_step_) : kZero};
  }

  void move(Lanes length, Mask lanes) override {
    lanes &= binds_;
    z_.head = lanes ? z_.head + length * z_step_.head : z_.head;
    for (Index t = 0; t < r_.size(); ++t) {
      z_.tail[t] = lanes ? z_.tail[t] + length * z_step_.tail[t] : z_.tail[t];
    }
    r_.set_multiplier(z_.head / radius_);
  }

 private:
  struct Point {
    Lanes head;
    Vector tail;
  };

  static Lanes inner(const Point& a, const Point& b) {
    return a.head * b.head + dot(a.tail, b.tail);
  }
  static Lanes determinant(const Point& a) { return a.head * a.head - dot(a.tail, a.tail); }

  // Returns the reciprocal of the step along `way` at which the determinant reaches zero.
  static Lanes steepest(const Point& from, const Point& way) {
    const Lanes half = from.head * way.head - dot(from.tail, way.tail);
    const Lanes root = sqrt(max(half * half - determinant(from) * determinant(way), kZero));
    return half < 0 ? (root - half) / determinant(from) : -determinant(way) / (root + half);
  }

  [[nodiscard]] Point within(Lanes head, ConstSpan x) const {
    Point point{head, Vector(r_.size())};
    for (Index t = 0; t < r_.size(); ++t) point.tail[t] = r_.in_ball[t] * x[t];
    return point;
  }

  // Multiplies by W, or by its inverse if the power is -1.
  [[nodiscard]] Point scaled(const Point& a, double power) const {
    const Lanes unit = power > 0 ? unit_ : 1 / unit_;
    const Lanes along = dot(w_.tail, a.tail);
    Point result{unit * (w_.head * a.head + power * along), Vector(r_.size())};
    add_multiple(unit, a.tail, result.tail);
    add_multiple(unit * (power * a.head + along / (1 + w_.head)), w_.tail, result.tail);
    return result;
  }

  Mask binds_{};
  Lanes radius_{};
  Point s_{}, z_{}, s_step_{}, z_step_{};
  Point w_{};  // W is unit_ times the hyperbolic rotation that takes (1, 0) to this point.
  Lanes unit_{};
};

}  // namespace jaxerm
