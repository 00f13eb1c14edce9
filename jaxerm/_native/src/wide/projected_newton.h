// The projected Newton method (Bertsekas, 1982), with Levenberg and Marquardt's damping.
//
// A step frees the entries that lie within a smooth piece of the regularizer, and a few of those
// that are pulled hardest off a kink or a bound. An entry that would leave its piece stops at its
// end, so zeros are exact.
#pragma once

#include "newton_system.h"

namespace jaxerm::wide {

class ProjectedNewton {
 public:
  // The groups of its steps will be among the first `entries` entries of x.
  ProjectedNewton(Objective& objective, Index entries)
      : f_(objective), system_(objective, entries), trial_(objective.new_scores()) {}

  void forget() {
    system_.forget();
    damping_ = 0;
  }

  // Moves some groups, whose gradient must be up to date. Returns the fall in the objective, or a
  // negative number if there was no step. Newton's system is solved to this relative accuracy.
  double step(const Groups& groups, double accuracy) {
    Groups entering = choose_entering(groups);
    for (;;) {
      set_free(groups, entering);
      if (free_.size() == 0) return -1;
      Direction direction = system_.solve(descent_, curvature(), accuracy);
      // With a factor it is cheap to solve again, without the entries that would go the wrong way.
      const bool is_changed = system_.has_factor() && drop_reluctant(entering, direction.step);
      if (!is_changed) return search(std::move(direction));
    }
  }

  // Solves Newton's system for another right side, on the entries that are free and on `others`.
  // Elsewhere the result is the right side. Returns nothing if it cannot be trusted.
  std::optional<Numbers> divide(const Numbers& right, const Groups& others) {
    damping_ = 0;
    set_free(f_.r.groups(), others);
    const PenaltyCurvature r = curvature();
    Numbers own(free_.size());
    for (Index a = 0; a < free_.size(); ++a) own[a] = right[f_.A.place(free_.entries[a])];
    f_.centre_intercepts(own);
    Numbers solution = system_.solve(own, r, kFinestAccuracy).step;
    Numbers residual = own;
    residual.add(-1, system_.multiply(solution, r));
    f_.centre_intercepts(residual);
    Numbers correction = system_.solve(residual, r, 0x1p-8).step;
    solution.add(1, correction);
    f_.centre_intercepts(solution);
    f_.centre_intercepts(correction);
    double size = 0;
    double error = 0;
    double damped = 0;  // The share of solution·right that stems from the least damping.
    for (const Piece& piece : pieces_) {
      for (Index a = piece.place; a < places_of(piece).end; ++a) {
        size += (metric_[a] + piece.l2) * solution[a] * solution[a];
        error += (metric_[a] + piece.l2) * correction[a] * correction[a];
        if (piece.l2 == 0) damped += kLeastDamping * metric_[a] * solution[a] * solution[a];
      }
    }
    if (!(error <= 1e-10 * size && damped <= 1e-4 * solution.dot(own))) return {};
    Numbers whole = right;
    for (Index a = 0; a < free_.size(); ++a) whole[f_.A.place(free_.entries[a])] = solution[a];
    return whole;
  }

  // Whether a group lies within a smooth piece of the regularizer.
  [[nodiscard]] bool is_inside(const Group& group, const Regularizer::Terms& r) const {
    const double x = f_.x[group.first];
    return r.lower < x && x < r.upper && (r.l1 == 0 || group.norm(f_.x) > 0);
  }

  static constexpr double kFinestAccuracy = 0x1p-30;

 private:
  static constexpr Index kFewestEntering = 8;
  static constexpr Index kMostTrials = 48;
  static constexpr Index kProjectedTrials = 4;
  static constexpr double kSufficientDecrease = 1.0 / 8;
  static constexpr double kFlatSlope = 1.0 / 64;    // Of that at the start of a line search.
  static constexpr double kLeastDamping = 0x1p-36;  // Where there is no ℓ2 term.

  // A free group, and its place among the free entries.
  struct Piece {
    Group group;
    Index place;
    double lower, upper;  // The ends of the piece, for a single entry.
    double l1, l2;
    double length;  // The group's norm.
    // The part along the axis of the subgradient that the loss asks for, from 0 to 1.
    double alignment = 1;
  };

  [[nodiscard]] Regularizer::Terms terms(const Group& group) const {
    return f_.r.of(group.first, f_.level);
  }

  // Returns the objective's slope in a single entry, on the side to which it would move.
  [[nodiscard]] double slope(Index t, const Regularizer::Terms& r) const {
    const double x = f_.x[t];
    const double smooth = f_.gradient[t] + r.l2 * x;
    return smooth + (x != 0 ? r.l1 * sign(x) : -clip(smooth, -r.l1, r.l1));
  }

  // Returns how steeply the objective falls as a group leaves its kink or its bound.
  [[nodiscard]] double violation(const Group& group, const Regularizer::Terms& r) const {
    if (!group.is_single()) {
      const double length = group.norm(f_.x);
      if (length == 0) return Regularizer::pull(group, r, f_.x, f_.gradient) - r.l1;
      double squares = 0;
      for (Index t = group.first; t < group.end; ++t) {
        squares += std::pow(f_.gradient[t] + r.l1 * f_.x[t] / length, 2);
      }
      return std::sqrt(squares);
    }
    const double x = f_.x[group.first];
    const double own = slope(group.first, r);
    return std::max(x > r.lower ? own : 0, x < r.upper ? -own : 0);
  }

  // A group enters only if it is further from optimal than the typical free one.
  [[nodiscard]] Groups choose_entering(const Groups& groups) const {
    if (!f_.r.has_pieces()) return {};
    std::vector<std::pair<double, Index>> candidates;
    double squares = 0;
    Index inside = 0;
    for (Index k = 0; k < std::ssize(groups); ++k) {
      const Group& group = groups[k];
      const Regularizer::Terms r = terms(group);
      const double excess = violation(group, r);
      if (is_inside(group, r)) {
        squares += std::pow(excess / group.norm(f_.own_norms), 2);
        ++inside;
      } else if (excess > 0) {
        candidates.emplace_back(-excess / group.norm(f_.own_norms), k);
      }
    }
    const double typical = std::sqrt(squares / static_cast<double>(std::max(inside, Index{1})));
    std::erase_if(candidates, [&](const auto& candidate) { return -candidate.first < typical; });
    const Index most = std::max(kFewestEntering, inside / 2);
    if (f_.r.selects() && std::ssize(candidates) > most) {
      std::nth_element(candidates.begin(), candidates.begin() + most, candidates.end());
      candidates.resize(most);
    }
    Groups entering;
    for (const auto& candidate : candidates) entering.push_back(groups[candidate.second]);
    std::ranges::sort(entering, {}, &Group::first);
    return entering;
  }

  void set_free(const Groups& groups, const Groups& entering) {
    pieces_.clear();
    free_.entries.clear();
    auto next = entering.begin();
    for (const Group& group : groups) {
      const Regularizer::Terms r = terms(group);
      const bool enters = next != entering.end() && next->first == group.first;
      if (!enters && !is_inside(group, r)) continue;
      if (enters) ++next;
      Piece piece{group, free_.size(), r.lower, r.upper, r.l1, r.l2, group.norm(f_.x)};
      if (group.is_single() && r.l1 > 0) {
        const double side = piece.length > 0 ? f_.x[group.first] : -slope(group.first, r);
        side > 0 ? piece.lower = std::max(r.lower, 0.0) : piece.upper = std::min(r.upper, 0.0);
      }
      pieces_.push_back(piece);
      for (Index t = group.first; t < group.end; ++t) f_.A.select(t, free_);
    }
    descent_ = axes_ = Numbers(free_.size());
    for (Piece& piece : pieces_) {
      const Group& group = piece.group;
      if (group.is_single()) {
        descent_[piece.place] = -slope(group.first, {piece.l1, piece.l2, 0, 0});
        continue;
      }
      const Numbers& along = piece.length > 0 ? f_.x : f_.gradient;
      const double inverse = 1 / (piece.length > 0 ? piece.length : -group.norm(along) - 1e-290);
      double pull = 0;
      for (Index t = group.first, a = piece.place; t < group.end; ++t, ++a) {
        axes_[a] = along[t] * inverse;
        descent_[a] = -f_.gradient[t] - piece.l1 * axes_[a];
        pull -= f_.gradient[t] * axes_[a];
      }
      if (piece.length == 0) continue;
      piece.alignment = pull > 0 ? pull / std::max(piece.l1, group.norm(f_.gradient)) : 0;
    }
  }

  // A group's norm has the Hessian (I - uuᵀ)/‖θ‖ for the axis u. Scaling uuᵀ by the alignment, as
  // in the primal-dual method of Chan, Golub and Mulet (1999), lets a small group turn. One that is
  // entering is given the norm that it would reach alone.
  PenaltyCurvature curvature() {
    metric_ = system_.select(free_);
    const bool follows_ridge = follow_ridge();
    PenaltyCurvature r{metric_, Numbers(free_.size()), Numbers(free_.size()), {}, follows_ridge};
    for (const Piece& piece : pieces_) {
      const Group own = places_of(piece);
      double bend = 0;
      if (!own.is_single()) {
        const double reach = own.norm(descent_) / (own.norm(metric_) + 1e-290);
        bend = piece.l1 / ((piece.length > 0 ? piece.length : reach) + 1e-290);
        r.groups.push_back(own);
      }
      const double damping = piece.l2 > 0 ? damping_ : std::max(damping_, kLeastDamping);
      for (Index a = own.first; a < own.end; ++a) {
        r.shift[a] = piece.l2 + bend + damping * metric_[a];
        if (bend > 0) r.v[a] = std::sqrt(bend * piece.alignment) * axes_[a];
      }
    }
    return r;
  }

  // With more free entries than scores, the solution lies in the span of the rows, scaled by the
  // ridge. Steps leave that span unless the preconditioner and the damping are multiples of the
  // ridge too, and a weak ridge is slow to bring them back. Returns whether it made them so.
  bool follow_ridge() {
    const auto features = std::span(pieces_).subspan(f_.A.intercepts());
    if (std::ssize(features) <= f_.A.outputs() * f_.call.rows()) return false;
    double multiple = 0;
    for (const Piece& piece : features) {
      if (piece.l2 == 0) return false;
      multiple += metric_[piece.place] / piece.l2;
    }
    multiple /= static_cast<double>(features.size());
    for (const Piece& piece : features) metric_[piece.place] = multiple * piece.l2;
    return true;
  }

  static Group places_of(const Piece& piece) {
    return {piece.place, piece.place + piece.group.end - piece.group.first};
  }

  [[nodiscard]] double along_axis(const Piece& piece, const Numbers& step) const {
    double along = 0;
    for (Index a = piece.place; a < places_of(piece).end; ++a) along += axes_[a] * step[a];
    return along;
  }

  // Returns the share of the step at which a group reaches the end of its piece.
  [[nodiscard]] double room(const Piece& piece, const Numbers& step) const {
    if (!piece.group.is_single()) {
      const double along = along_axis(piece, step);
      // Newton's steps only approach zero, so a group that loses most of its norm goes all the way.
      const bool may_vanish = piece.alignment > 0.5 || piece.group.norm(f_.gradient) <= piece.l1;
      const bool vanishes = may_vanish && piece.l1 > 0 && along < -0.75 * piece.length;
      return vanishes ? std::min(piece.length / -along, 1.0) : kInfinity;
    }
    const double move = step[piece.place];
    const double end = move > 0 ? piece.upper : piece.lower;
    return move != 0 ? (end - f_.x[piece.group.first]) / move : kInfinity;
  }

  bool drop_reluctant(Groups& entering, const Numbers& step) const {
    return 0 < std::erase_if(entering, [&](const Group& group) {
             const auto first = [](const Piece& piece) { return piece.group.first; };
             return room(*std::ranges::lower_bound(pieces_, group.first, {}, first), step) <= 0;
           });
  }

  // Keeps each entering group on its axis, and holds what cannot move at all. The objective then
  // falls no less steeply. Returns the share of the step at which the first piece ends.
  double make_feasible(Direction& direction) {
    Numbers change(free_.size());
    double first_end = kInfinity;
    rooms_.clear();
    for (const Piece& piece : pieces_) {
      const double own = rooms_.emplace_back(room(piece, direction.step));
      const bool is_on_axis = !piece.group.is_single() && piece.length == 0 && piece.l1 > 0;
      if (own > 0) first_end = std::min(first_end, own);
      if (own > 0 && !is_on_axis) continue;
      const double along = own > 0 ? along_axis(piece, direction.step) : 0;
      for (Index a = piece.place; a < places_of(piece).end; ++a) {
        change[a] = along * axes_[a] - std::exchange(direction.step[a], along * axes_[a]);
      }
      rooms_.back() = kInfinity;
    }
    if (f_.r.has_pieces()) f_.A.add_product(free_, change, direction.image, f_.team);
    return first_end;
  }

  // Leaves in `moved_` and `trial_` the point at this share of the step. Returns the objective's
  // fall.
  double try_step(const Direction& direction, double share, double first_end) {
    Numbers cut(share >= first_end ? free_.size() : 0);  // What the ends of the pieces take off.
    double rise = 0;
    for (Index k = 0; k < std::ssize(pieces_); ++k) {
      const Piece& piece = pieces_[k];
      const bool stops = share >= rooms_[k];
      double growth = 0;  // Of the group's squared norm.
      for (Index t = piece.group.first, a = piece.place; t < piece.group.end; ++t, ++a) {
        const double free = f_.x[t] + share * direction.step[a];
        moved_[a] = clip(free, piece.lower, piece.upper);
        if (stops) {
          const double end = direction.step[a] > 0 ? piece.upper : piece.lower;
          moved_[a] = piece.group.is_single() ? end : 0;
          cut[a] = moved_[a] - free;
        }
        growth += (moved_[a] - f_.x[t]) * (moved_[a] + f_.x[t]);
      }
      rise += piece.l2 * growth / 2;
      if (piece.l1 > 0 && growth != 0) {
        rise += piece.l1 * growth / (piece.length + places_of(piece).norm(moved_));
      }
    }
    trial_.values = f_.at.values;
    trial_.values.add(share, direction.image);
    if (share >= first_end) f_.A.add_product(free_, cut, trial_.values, f_.team);
    f_.loss.evaluate(trial_);
    return f_.at.smoothed - trial_.smoothed - rise;
  }

  // Returns the first two derivatives of the objective along the step, at the point being tried.
  [[nodiscard]] std::pair<double, double> derivatives(const Direction& direction) const {
    Numbers curved = direction.image;
    f_.loss.multiply(trial_.curvatures, curved);
    double slope = trial_.slopes.dot(direction.image);
    double curvature = curved.dot(direction.image);
    for (const Piece& piece : pieces_) {
      const double length = places_of(piece).norm(moved_);
      for (Index a = piece.place; a < places_of(piece).end; ++a) {
        const double step = direction.step[a];
        slope += (piece.l2 + (length > 0 ? piece.l1 / length : 0)) * moved_[a] * step;
        curvature += piece.l2 * step * step;
      }
    }
    return {slope, curvature};
  }

  // Returns the share of the step to take, with that point as the one being tried, and the fall.
  //
  // The projected step is a straight line up to the first end of a piece. A few points beyond are
  // tried. On the line, Newton's method in a bracket finds the minimum. A loss whose curvature
  // jumps needs that accuracy to find the rows that have curvature.
  std::pair<double, double> best_share(const Direction& direction, double first_end,
                                       double decrement) {
    const double noise =
        kLossError * (f_.at.loss + f_.at.slope_norm * std::sqrt(f_.at.values.dot(f_.at.values)));
    double share = 1;
    for (Index trial = 0; trial < kProjectedTrials && share > first_end; ++trial, share /= 4) {
      const double fall = try_step(direction, share, first_end);
      if (fall >= decrement * first_end - noise) return {share, fall};
    }
    double low = 0;
    double high = share = std::min(first_end, 1.0);
    for (Index trial = 0; trial < kMostTrials; ++trial) {
      const double fall = try_step(direction, share, first_end);
      if (trial == 0 && fall >= kSufficientDecrease * share * decrement - noise)
        return {share, fall};
      const auto [slope, curvature] = derivatives(direction);
      if (fall > 0 && (std::abs(slope) <= kFlatSlope * decrement || high - low < 0x1p-20 * low)) {
        return {share, fall};
      }
      (slope < 0 && fall > -noise && trial > 0 ? low : high) = share;
      // Newton's steps are short where the loss is exponential, so every third one is a bisection.
      const double newton = share - slope / curvature;
      const bool is_usable = trial % 3 != 2 && low < newton && newton < high;
      share = is_usable ? newton : (low > 0 ? std::sqrt(low * high) : high / 16);
    }
    return {low, try_step(direction, low, first_end)};
  }

  double search(Direction direction) {
    const double first_end = make_feasible(direction);
    const double decrement = descent_.dot(direction.step);
    if (!(decrement > 0)) return -1;
    moved_ = Numbers(free_.size());
    const auto [share, fall] = best_share(direction, first_end, decrement);
    if (share == 0) return -1;
    // With a factor it is cheap to drop entries one by one, so an end of a piece is no setback.
    const bool is_setback = share < std::max(first_end, 1.0 / 16) || !system_.has_factor();
    accept(direction.step, share, is_setback, decrement);
    return std::max(fall, 0.0);
  }

  // A step that had to be shortened raises the damping, in proportion to the curvature along it.
  void accept(const Numbers& step, double share, bool is_setback, double decrement) {
    for (const Piece& piece : pieces_) {
      for (Index t = piece.group.first, a = piece.place; t < piece.group.end; ++t, ++a) {
        f_.x[t] = moved_[a];
      }
    }
    std::swap(f_.at, trial_);
    if (share == 1 || !is_setback) {
      damping_ /= 8;
      return;
    }
    double size = 1e-290;
    for (Index a = 0; a < free_.size(); ++a) size += metric_[a] * step[a] * step[a];
    damping_ += std::min(decrement / size, 1 + damping_) * (1 / std::sqrt(share) - 1);
  }

  Objective& f_;
  NewtonSystem system_;
  double damping_ = 0;  // In units of the diagonal of AᵀHA.
  std::vector<Piece> pieces_;
  std::vector<double> rooms_;  // For each piece.
  Selection free_;
  // For the free entries: minus the objective's gradient, the groups' axes, the diagonal of AᵀHA,
  // and the point that is being tried.
  Numbers descent_, axes_, metric_, moved_;
  Scores trial_;
};

}  // namespace jaxerm::wide
