// Mehrotra's predictor-corrector method, for a loss with kinks.
//
// At each kink of each row, the distance u - at is split as above - below, and the slope α lies
// between low and high. The central path has (high - α) · above = (α - low) · below = μ.
// Eliminating all three leaves a system in x alone, with a curvature for each row.
#pragma once

#include "barriers.h"
#include "proposal.h"

namespace jaxerm {

class InteriorPoint {
 public:
  explicit InteriorPoint(Problem& problem)
      : problem_(problem), design_(problem.design()), r_(problem.penalty), H_(problem, 1) {}

  // Starts afresh, and improves the proposal in the open lanes. With the most effort, the
  // systems are solved by QR.
  void solve(const Vector& start, const Stop& stop, Effort effort, Mask open, Proposal& best) {
    const Mask asked = open;
    Lanes multiplier = r_.multiplier;
    centre(start, effort == Effort::kLenient ? largest_row() : kOne);
    best.at.reset();
    is_single_ = stop.is_coarse && effort != Effort::kLenient && design_.has_single_grams();
    passes_ = Precision::kDouble;
    Lanes least = best.x.empty() ? kInfinite : best.goal.objective;
    if (best.x.empty()) best.x = x_;
    Lanes idle = kZero;
    Lanes fewest = kInfinite;  // The least that the products have been,
    Lanes stalls = kZero;      // and the steps since.
    Lanes last_gap = kInfinite;
    Mask has_met_tol = kNone;
    Mask moves = kNone;
    Lanes length = kZero;
    while (true) {
      const Iterate now = advance(length, moves);
      const bool is_rounded = passes_ == Precision::kSingle;
      const Lanes objective = now.loss + r_.value(x_);
      const Lanes scale = problem_.tolerance_scale(objective);
      const Lanes wanted = Goal{objective, scale, stop.tol / 2}.allowance();
      choose_passes(wanted);
      const Mask is_last = (best.steps >= stop.max_steps) | ~(objective > stop.negligible) |
                           ~is_finite(objective + now.products);
      stalls = now.products < 0.9 * fewest ? kZero : stalls + 1;
      fewest = stalls == 0 ? now.products : fewest;
      const Mask is_better = open & ~has_met_tol & (objective < least);
      assign(is_better, x_, best.x);
      least = is_better ? objective : least;
      moves = open;
      // Where the minimiser is not unique, the slopes lose their room as the products fall. So
      // they are certified as soon as they can meet tol.
      if (const Mask ending = open & (is_last | (now.products <= wanted) | (stalls >= kMostStalls));
          any(ending)) {
        Vector candidate = x_;
        const Goal goal = prune(candidate, now, is_rounded, now.products / objective, stop.tol);
        // Lanes wait for each other, before they take more than the quick certificate.
        const Mask is_judged = any(open & ~ending & ~has_met_tol) ? kNone : ending;
        const Effort most = any(is_judged) ? Effort::kLenient : Effort::kQuick;
        certify(problem_, candidate, duals(), nullptr, goal, most, ending, best.bound);
        gather_curvatures();  // The certificate has taken their room.
        const Mask is_met = ending & goal.is_met(best.bound);
        assign(is_met, candidate, best.x);
        least = is_met ? goal.objective : least;
        const Mask is_best = is_met | (ending & ~has_met_tol);
        multiplier = is_best ? r_.multiplier : multiplier;
        if (design_.call().has(kExact)) keep_slopes(is_best, best.slopes);
        has_met_tol |= is_met;
        const Lanes gap = least - best.bound.measured;
        idle = is_judged ? (gap < 0.9 * last_gap ? kZero : idle + 1) : idle;
        last_gap = is_judged ? gap : last_gap;
        const Mask is_done =
            is_met & (now.products <= Goal{objective, scale, stop.aim}.allowance());
        open &= ~is_done & ~is_last & (idle < kPatience);
        moves = open & (is_judged | has_met_tol | ~(now.products <= kWaitingShare * wanted));
      }
      if (!any(open)) break;
      length = next_step(now, effort == Effort::kLenient);
      for (const Lanes entry : step_) length = is_finite(entry) ? length : kZero;
      best.steps += indicator(moves);
      moves &= length > 0;
    }
    if (r_.ball != Ball::kNone) r_.set_multiplier(multiplier);
    if (any(asked & ~has_met_tol)) least = problem_.evaluate(best.x, false).loss + r_.value(best.x);
    best.goal = {least, problem_.tolerance_scale(least), stop.tol};
  }

 private:
  static constexpr double kPatience = 6;
  static constexpr double kMostStalls = 30;
  static constexpr double kShortStep = 0.1;
  static constexpr double kToBoundary = 0.99;
  static constexpr double kWaitingShare = 1.0 / 16;

  // The variables of one kink of one row, and their steps.
  struct State {
    Lanes over_low, under_high;  // α - low and high - α, each kept to its own precision.
    Lanes above, below;
    Lanes distance, curvature;
    Lanes slope_step, above_step, below_step;
  };

  struct Iterate {
    Lanes loss, products;
    Vector descent;  // The right side for the predictor.
    Vector diagonal;
    std::vector<Vector> terms;
  };

  static Lanes slope_of(const State& s, const Kink& kink) {
    return s.over_low < s.under_high ? kink.low + s.over_low : kink.high - s.under_high;
  }

  // Fills in the tangents at `inputs` whose slopes are the present dual variables.
  [[nodiscard]] Tangents duals() const {
    return [this](Index, Index first, std::span<Tangent> tangents) {
      std::ranges::fill(tangents, Tangent{kZero, kZero, kInfinite, kZero});
      const std::vector<Kink>& kinks = problem_.loss().kinks();
      for (Index k = 0; k < std::ssize(kinks); ++k) {
        for (Index i = first; Tangent & tangent : tangents) {
          const State& s = states_[k * design_.rows() + i];
          const Lanes slope = clip(slope_of(s, kinks[k]), kinks[k].low, kinks[k].high);
          const Lanes room = min(slope - kinks[k].low, kinks[k].high - slope);
          const Lanes distance = problem_.inputs[i++] - kinks[k].at;
          tangent.value += slope * distance;
          tangent.slope += slope;
          tangent.distance = room > tangent.room ? abs(distance) : tangent.distance;
          tangent.room = max(room, tangent.room);
        }
      }
    };
  }

  void keep_slopes(Mask lanes, Vector& slopes) const {
    slopes.resize(design_.rows());
    problem_.over_rows(0, [&](const Block& block) {
      problem_.for_tangents(block, duals(), [&](Index, Index i, Lanes&, const Tangent& at) {
        slopes[i] = lanes ? at.slope : slopes[i];
      });
    });
  }

  [[nodiscard]] Lanes largest_row() const {
    const Vector sizes = design_.row_sizes();
    Lanes largest = kOne;
    for (Index i = 0; i < design_.rows(); ++i)
      largest = problem_.weights(0, i) > 0 ? max(sizes[i], largest) : largest;
    return design_.layout() == Layout::kOneMember ? broadcast(largest_lane(largest)) : largest;
  }

  // Calls visit(row in the block, row, state, kink) on a block of rows.
  template <class Visit>
  void for_states(const Block& block, Visit visit) {
    const std::vector<Kink>& kinks = problem_.loss().kinks();
    for (Index k = 0; k < std::ssize(kinks); ++k) {
      const Kink kink = kinks[k];
      State* states = &states_[k * design_.rows() + block.first];
      for (Index r = 0; r < block.size; ++r) visit(r, block.first + r, states[r], kink);
    }
  }

  // Puts every slope in the middle of its range. A step can change a row's distance by little more
  // than its slack, so huge rows need a `widening` of that.
  void centre(const Vector& start, Lanes widening) {
    x_ = r_.ball == Ball::kNone ? start : problem_.origin;
    r_.retract(x_);
    step_.assign(r_.size(), kZero);
    const Index kinks = std::ssize(problem_.loss().kinks());
    states_.resize(kinks * design_.rows());
    const Lanes typical = problem_.tolerance_scale(problem_.evaluate(x_, false).loss);
    const Lanes slack = widening * (typical > 0 ? typical : kOne);
    problem_.over_rows(0, [&](const Block& block) {
      for_states(block, [&](Index, Index i, State& s, const Kink& kink) {
        s.over_low = s.under_high = (kink.high - kink.low) / 2;
        s.above = max(problem_.inputs[i] - kink.at, kZero) + slack;
        s.below = max(kink.at - problem_.inputs[i], kZero) + slack;
        s.slope_step = s.above_step = s.below_step = kZero;
      });
    });
    if (r_.ball == Ball::kL2) {
      barrier_ = std::make_unique<ConeBarrier>(r_);
    } else {
      barrier_ = r_.has_pieces ? std::make_unique<L1Barrier>(r_) : std::make_unique<Barrier>(r_);
    }
    weight_ = static_cast<double>(2 * kinks) + barrier_->start(x_, slack);
  }

  // Takes the latest step in some lanes, and prepares the next.
  Iterate advance(Lanes length, Mask lanes) {
    for (Index t = 0; t < r_.size(); ++t) x_[t] = lanes ? x_[t] + length * step_[t] : x_[t];
    if (any(lanes)) barrier_->move(length, lanes);
    Iterate now{kZero, kZero, Vector(r_.size()), Vector(r_.size()), {}};
    const Vector sums = design_.pass(
        {.x = x_, .gradient = now.descent, .sums = 2, .precision = passes_},
        [&](const Block& block) {
          problem_.to_inputs(block);
          const Span curvatures = problem_.row_numbers.span().subspan(block.first, block.size);
          std::ranges::copy(block.scores, &problem_.inputs[block.first]);
          std::ranges::fill(block.scores, kZero);
          std::ranges::fill(curvatures, kZero);
          Lanes loss = kZero;
          Lanes products = kZero;
          for_states(block, [&](Index r, Index i, State& s, const Kink& kink) {
            const Lanes w = problem_.weights(0, i);
            const Mask moves = lanes & (w > 0);
            s.over_low = moves ? s.over_low + length * s.slope_step : s.over_low;
            s.under_high = moves ? s.under_high - length * s.slope_step : s.under_high;
            s.above = moves ? s.above + length * s.above_step : s.above;
            s.below = moves ? s.below + length * s.below_step : s.below;
            s.distance = problem_.inputs[i] - kink.at;
            s.curvature =
                s.over_low * s.under_high / (s.above * s.over_low + s.below * s.under_high);
            s.slope_step = s.curvature * s.distance;
            s.above_step = -s.above;
            s.below_step = -s.below;
            curvatures[r] += w * s.curvature;
            block.scores[r] -= w * problem_.signs(0, i) * (slope_of(s, kink) + s.slope_step);
            loss += w * max(kink.low * s.distance, kink.high * s.distance);
            products += w * (s.under_high * s.above + s.over_low * s.below);
          });
          block.sums[0] += loss;
          block.sums[1] += products;
        });
    now.loss = sums[0];
    now.products = sums[1] + barrier_->add_matrix(x_, now.diagonal, now.terms);
    return now;
  }

  // Sets to zero what tends there, and leaves the problem's inputs at the result.
  Goal prune(Vector& x, const Iterate& now, bool is_rounded, Lanes share, Lanes tol) {
    const Lanes loss =
        barrier_->prune(x, share) || is_rounded ? problem_.evaluate(x, false).loss : now.loss;
    const Lanes penalty = r_.value(x);
    return {loss + penalty, problem_.tolerance_scale(loss + penalty), tol};
  }

  // Single precision serves the passes while its errors in the loss are below what is `wanted`.
  void choose_passes(Lanes wanted) {
    const Lanes error =
        design_.single_score_error() * design_.score_norm(x_) * problem_.weight_norm;
    const bool serves = is_single_ && design_.has_single_passes() && r_.has_ridge(design_) &&
                        !any(~(error <= 4 * wanted));
    passes_ = serves ? Precision::kSingle : Precision::kDouble;
  }

  // The matrix grows ill-conditioned toward the end, and from then on needs double precision.
  void factorize(const Iterate& now, bool uses_root) {
    form_and_factorize(now, uses_root);
    if (!is_single_ || factor_.suits_single(H_)) return;
    is_single_ = false;
    form_and_factorize(now, uses_root);
  }

  void form_and_factorize(const Iterate& now, bool uses_root) {
    H_.form(problem_.row_numbers.span(), is_single_ ? Precision::kSingle : Precision::kDouble);
    if (uses_root) H_.form_root(problem_.row_numbers.span());
    Vector diagonal(r_.size());
    for (Index t = 0; t < r_.size(); ++t) {
      diagonal[t] = r_.is_fixed[t] ? kInfinite
                                   : now.diagonal[t] + ridge(t) + Factor::lost_pivot(H_) * H_(t, t);
    }
    factor_.factorize(H_, diagonal, now.terms);
  }

  // Finds the direction, and returns how far to go along it.
  Lanes next_step(Iterate now, bool uses_root) {
    factorize(now, uses_root);
    const Reach predictor = direction(kZero, kZero, std::move(now.descent));
    const Lanes length = 1 / max(predictor.steepest, kOne);
    const Lanes left =
        clip(1 - length + length * length * predictor.square / now.products, kZero, kOne);
    const Lanes target = left * left * left * now.products / weight_;
    // The predictor's second-order terms mislead if it could take only a short step.
    const Lanes trust = min(length / kShortStep, kOne);
    return min(kToBoundary / direction(target, trust, corrected_descent(target, trust)).steepest,
               kOne);
  }

  [[nodiscard]] Lanes ridge(Index t) const { return r_.ball == Ball::kNone ? r_.l2[t] : kZero; }

  void gather_curvatures() {
    problem_.over_rows(0, [&](const Block& block) {
      std::fill_n(&problem_.row_numbers[block.first], block.size, kZero);
      for_states(block, [&](Index, Index i, State& s, const Kink&) {
        problem_.row_numbers[i] += problem_.weights(0, i) * s.curvature;
      });
    });
  }

  // Returns the rows' right side for the products `target`, corrected by the predictor's steps.
  Vector corrected_descent(Lanes target, Lanes trust) {
    Vector descent(r_.size());
    design_.pass({.gradient = descent, .precision = passes_}, [&](const Block& block) {
      for_states(block, [&](Index r, Index i, State& s, const Kink& kink) {
        // Each step is first given the part that does not depend on the change in u.
        const Lanes inverse = 1 / (s.over_low * s.under_high);
        const Lanes above = (target + trust * s.slope_step * s.above_step) * (s.over_low * inverse);
        const Lanes below =
            (target - trust * s.slope_step * s.below_step) * (s.under_high * inverse);
        s.slope_step = s.curvature * (s.distance - above + below);
        s.above_step = above - s.above;
        s.below_step = below - s.below;
        const Lanes slope = slope_of(s, kink) + s.slope_step;
        block.scores[r] -= problem_.weights(0, i) * problem_.signs(0, i) * slope;
      });
    });
    return descent;
  }

  // Solves for the step in x, given the rows' right side, and completes all the other steps.
  Reach direction(Lanes target, Lanes trust, Vector descent) {
    step_ = std::move(descent);
    for (Index t = 0; t < r_.size(); ++t) step_[t] -= ridge(t) * x_[t];
    barrier_->add_descent(x_, target, trust, step_);
    factor_.solve(step_);
    const Vector sums = design_.pass(
        {.x = step_, .sums = 2, .maxima = 1, .precision = passes_}, [&](const Block& block) {
          Lanes steepest = block.sums[0];
          Lanes square = kZero;
          for_states(block, [&](Index r, Index i, State& s, const Kink&) {
            const Lanes w = problem_.weights(0, i);
            s.slope_step += s.curvature * problem_.signs(0, i) * block.scores[r];
            const Lanes relative = s.slope_step / (s.over_low * s.under_high);
            const Lanes rise = relative * s.over_low;
            const Lanes fall = relative * s.under_high;
            s.above_step += s.above * rise;
            s.below_step -= s.below * fall;
            const Lanes shrinking =
                -min(s.above_step * s.below, s.below_step * s.above) / (s.above * s.below);
            steepest = max(w > 0 ? max(max(rise, -fall), shrinking) : kZero, steepest);
            square += w > 0 ? w * s.slope_step * (s.below_step - s.above_step) : kZero;
          });
          block.sums[0] = steepest;
          block.sums[1] += square;
        });
    const Reach others = barrier_->follow(x_, step_);
    return {max(others.steepest, sums[0]), sums[1] + others.square};
  }

  Problem& problem_;
  const Design& design_;
  Penalty& r_;
  Hessian H_;
  Factor factor_;
  std::unique_ptr<Barrier> barrier_;
  bool is_single_ = false;  // Whether the matrix is formed in single precision.
  Precision passes_ = Precision::kDouble;
  Lanes weight_{};  // Of all the products.
  Vector x_, step_;
  std::vector<State> states_;
};

}  // namespace jaxerm
