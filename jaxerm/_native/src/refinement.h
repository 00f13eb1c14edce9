// From a solver's close answer to the minimiser itself, by Newton's method on its active set.
#pragma once

#include "kkt.h"

namespace jaxerm {

class Refinement {
 public:
  // With kinks, the tangents have the solver's slopes. The problem's penalty has the solver's
  // multiplier.
  Refinement(Problem& problem, const Vector& x, const Tangents& tangents, Lanes objective,
             Mask open)
      : problem_(problem),
        design_(problem.design()),
        r_(problem.penalty),
        point_{x, r_.multiplier, {}} {
    problem.evaluate(x, false);
    if (r_.ball != Ball::kNone) {
      // A constraint is active if its multiplier outweighs its slack, each in units of its own.
      const Lanes worth = r_.multiplier * r_.radius * (r_.ball == Ball::kL1 ? kOne : r_.radius);
      const Mask binds = worth > (1 - r_.norm(x) / r_.radius + kNear * kNear) * objective;
      r_.release_ball(~binds | (objective == 0), design_);
      point_.ball = r_.multiplier;
    }
    if (!kinks().empty()) identify(tangents, objective);
    const KktPoint first = point_;
    const Vector first_pieces = pieces_;
    for (Index round = 0; round < kMostRounds && any(open); ++round) open = step(open);
    assign(~is_known_, first.x, point_.x);
    assign(~is_known_, first.rows, point_.rows);
    assign(~is_known_, first_pieces, pieces_);
    point_.ball = is_known_ ? point_.ball : first.ball;
  }

  [[nodiscard]] const KktPoint& point() const { return point_; }
  // That of the Lagrangian, if the lane is known.
  [[nodiscard]] const Vector& gradient() const { return gradient_; }
  [[nodiscard]] const Vector& pieces() const { return pieces_; }
  // Marks the lanes in which the point is the one minimiser, and its system can be solved.
  [[nodiscard]] Mask is_known() const { return is_known_; }

 private:
  static constexpr Index kMostRounds = 24;
  // A point that breaks a condition by this share of its scale counts as meeting it.
  static constexpr double kNear = 0x1p-24;
  static constexpr double kLargestResidual = 0x1p-18;  // Of a usual gradient.

  [[nodiscard]] const std::vector<Kink>& kinks() const { return problem_.loss().kinks(); }

  // The slope of the line on which a piece lies or starts, and the place of a piece's kink.
  [[nodiscard]] Lanes slope_of(Lanes piece) const {
    const Lanes later = piece < 4 ? kinks().front().high : kinks().back().high;
    return piece < 2 ? kinks().front().low : later;
  }
  [[nodiscard]] Lanes kink_of(Lanes piece) const {
    return piece < 2 ? kinks().front().at : kinks().back().at;
  }

  // A row is on a kink if its slope's room outweighs its distance, each in units of its own.
  void identify(const Tangents& tangents, Lanes objective) {
    const Lanes energy = problem_.over_rows(1, [&](const Block& block) {
      problem_.for_tangents(block, tangents, [&](Index, Index i, Lanes&, const Tangent& at) {
        block.sums[0] += problem_.weights(0, i) * at.slope * at.slope;
      });
    })[0];
    usual_slope_ = sqrt(energy);
    usual_distance_ = (energy > 0) & (objective > 0) ? objective / usual_slope_ : kOne;
    row_sizes_ = design_.row_sizes();
    pieces_.resize(design_.rows());
    point_.rows.resize(design_.rows());
    design_.pass({.x = point_.x}, [&](const Block& block) {
      problem_.for_tangents(block, tangents, [&](Index, Index i, Lanes& score, const Tangent& at) {
        const Lanes w = problem_.weights(0, i);
        const Lanes u = problem_.signs(0, i) * score - problem_.shifts(0, i);
        const Lanes rate =
            w > 0 ? usual_distance_ / (usual_slope_ > 0 ? usual_slope_ : kOne) : kZero;
        Lanes piece = kZero;
        for (const Kink& kink : kinks()) {
          piece += indicator(u - kink.at > rate * (kink.low - at.slope));
          piece += indicator(u - kink.at > rate * (kink.high - at.slope));
        }
        pieces_[i] = piece;
        point_.rows[i] = is_on_kink(piece) ? w * (at.slope - slope_of(piece)) : kZero;
      });
    });
  }

  // Returns the gradient of the Lagrangian, and leaves the problem's inputs at the point.
  KktPoint residual() {
    const Lanes norm = r_.norm(point_.x);
    const Lanes excess =
        (norm - r_.radius) * (r_.ball == Ball::kL1 ? kOne : (norm + r_.radius) / 2);
    KktPoint found{Vector(r_.size()), is_finite(r_.radius) ? excess : kZero,
                   Vector(pieces_.size())};
    if (kinks().empty()) {
      const Evaluation at = problem_.evaluate(point_.x, true);
      found.x = at.gradient;
      usual_slope_ = at.slope_norm * std::sqrt(static_cast<double>(design_.rows()));
    } else {
      design_.pass({.x = point_.x, .gradient = found.x}, [&](const Block& block) {
        problem_.to_inputs(block);
        problem_.for_entries(block, [&](Index, Index i, Lanes& u) {
          found.rows[i] = is_on_kink(pieces_[i]) ? u - kink_of(pieces_[i]) : kZero;
          problem_.inputs[i] = u;
          u = problem_.signs(0, i) *
              (problem_.weights(0, i) * slope_of(pieces_[i]) + point_.rows[i]);
        });
      });
    }
    add_multiple(kOne, r_.gradient(point_.x), found.x);
    return found;
  }

  // Takes one step, and returns the lanes that need another.
  Mask step(Mask open) {
    const KktPoint before = residual();
    const KktSystem system(problem_, point_.x, pieces_);
    const KktPoint step = system.solve(before).first;
    gradient_ = before.x;
    open &= system.is_regular();
    const Vector old = point_.x;
    KktPoint moved = point_;
    moved.add(-kOne, step);
    assign(open, moved.x, point_.x);
    assign(open, moved.rows, point_.rows);
    point_.ball = open ? moved.ball : point_.ball;
    open &= point_.ball >= 0;
    if (r_.ball != Ball::kNone) r_.set_multiplier(max(point_.ball, kZero));

    Mask is_settled = ~stop_at_kinks(old);
    if (kinks().empty()) {
      is_settled &= (system.length(step.x) <= kNear * 16) & ~changes_curvature();
      open &= ~(is_settled & system.hides_strengths(point_.x, usual_slope_));
    } else {
      const KktPoint after = residual();
      is_settled &= ~move_rows(after, open) & ~release_entries(after, system, open) &
                    is_stationary(after, system);
    }
    if (any(open & is_settled)) open &= ~is_settled | system.passes_probe();
    is_known_ |= open & is_settled;
    return open & ~is_settled;
  }

  // Marks the lanes in which the step moved some input of an exponential loss noticeably. With a
  // huge entry, even a short step can.
  Mask changes_curvature() {
    if (!problem_.loss().has_no_minimum()) return kNone;
    const Vector before(problem_.inputs.span().begin(), problem_.inputs.span().end());
    problem_.evaluate(point_.x, false);
    return problem_.over_rows(1, [&](const Block& block) {
      problem_.for_entries(block, [&](Index k, Index i, Lanes&) {
        const Lanes u = before[problem_.place(k, i)];
        block.sums[0] +=
            indicator(abs(problem_.inputs[problem_.place(k, i)] - u) > 1e-5 * (1 + abs(u)));
      });
    })[0] > 0;
  }

  // A huge row's multiplier may be far off, though the step in x is short.
  [[nodiscard]] Mask is_stationary(const KktPoint& residual, const KktSystem& system) const {
    const Vector sizes = design_.typical_sizes();
    Mask holds = kAll;
    for (Index t = 0; t < r_.size(); ++t) {
      const Lanes allowed = (kLargestResidual * usual_slope_ + 256 * kEpsilon) * sizes[t];
      holds &= system.is_held()[t] | (abs(residual.x[t]) <= allowed);
    }
    return holds;
  }

  // Holds the entries that a step took past zero or a bound, and marks their lanes.
  Mask stop_at_kinks(const Vector& old) {
    Mask stopped = kNone;
    for (Index t = 0; t < r_.size() && r_.groups.empty(); ++t) {
      const Lanes within = clip((r_.l1[t] > 0) & (old[t] * point_.x[t] < 0) ? kZero : point_.x[t],
                                r_.lower[t], r_.upper[t]);
      stopped |= within != point_.x[t];
      point_.x[t] = within;
    }
    return stopped;
  }

  // Lets go of the zeros whose gradients pass their strengths, and marks their lanes.
  Mask release_entries(const KktPoint& residual, const KktSystem& system, Mask open) {
    Mask released = kNone;
    for (Index t = 0; t < r_.size(); ++t) {
      const Mask enters = open & system.is_held()[t] & ~r_.is_fixed[t] &
                          (abs(residual.x[t]) > r_.l1[t] * (1 + kNear));
      point_.x[t] = enters ? -1e-150 * sign(residual.x[t]) : point_.x[t];
      released |= enters;
    }
    return released;
  }

  // Moves to the next piece each row that has left its own, and marks the lanes that have one, or
  // in which the rows on kinks cannot all lie there.
  Mask move_rows(const KktPoint& residual, Mask open) {
    const auto last = static_cast<double>(2 * kinks().size());
    return problem_.over_rows(1, [&](const Block& block) {
      problem_.for_entries(block, [&](Index, Index i, Lanes&) {
        const Lanes w = problem_.weights(0, i);
        const Lanes piece = pieces_[i];
        const Lanes surplus = point_.rows[i] / w;
        const Lanes width = slope_of(piece + 1) - slope_of(piece);
        const Lanes u = problem_.inputs[i];
        const Lanes near = kNear * usual_distance_;
        // A huge row's slope counts for more, and rounding may hide whether it is within its range.
        const Lanes slack = kNear * usual_slope_ / row_sizes_[i];
        const Lanes blur = 256 * kEpsilon * width;
        const Mask is_unclear =
            is_on_kink(piece) & (slack < blur) & (min(abs(surplus), abs(width - surplus)) < blur);
        const Mask rises = is_on_kink(piece) ? surplus > width + slack
                                             : (piece < last) & (u > kink_of(piece + 1) + near);
        const Mask falls =
            is_on_kink(piece) ? surplus < -slack : (piece > 0) & (u < kink_of(piece - 1) - near);
        const Mask moves = open & (w > 0) & (rises | falls);
        pieces_[i] = moves ? piece + (rises ? kOne : -kOne) : piece;
        point_.rows[i] = moves ? kZero : point_.rows[i];
        const Lanes rounding = 0x1p-40 * (abs(problem_.shifts(0, i)) + usual_distance_);
        block.sums[0] +=
            indicator(moves | is_unclear | ~(abs(residual.rows[i]) <= near / 64 + rounding));
      });
    })[0] > 0;
  }

  Problem& problem_;
  const Design& design_;
  Penalty& r_;
  KktPoint point_;
  Vector pieces_, row_sizes_;
  Vector gradient_ = Vector(point_.x.size());
  Lanes usual_slope_{}, usual_distance_{};  // Their product is the objective.
  Mask is_known_{};
};

}  // namespace jaxerm
