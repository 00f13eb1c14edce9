// Lower bounds on the optimum. Solvers propose tangents of the loss, and only this proves anything.
//
// The tangents add up to an affine minorant of the mean loss, from which fenchel.h has a bound. An
// entry of x that nothing restrains needs a gradient of exactly zero, so the slopes are corrected.
// With a budget τ, give each row Dᵢ = min(w · curvature, (w · room)²/τ). For a block B of entries,
// let ρ be the gradient's distance from an optimal one, M = AᵀDA + diag(l2) and η² = ρᵀM⁻¹ρ. Adding
// -DAM⁻¹ρ to the weighted slopes then
//
//   - changes none by more than η √Dᵢ, which is within its room if η² <= τ;
//   - lowers the minorant at x by at most η² + η √(Σ Dᵢ distanceᵢ²);
//   - makes the gradient optimal on B, to within η √l2, and elsewhere moves it by η √(AᵀDA)ⱼⱼ.
//
// Only η has to be computed.
#pragma once

#include <tuple>

#include "fenchel.h"
#include "null_space.h"
#include "rounding.h"

namespace jaxerm {

// Rounding may add this share of the objective to the gap of a fit that counts as converged.
constexpr double kRoundingShare = 0x1p-10;
// Single precision may add this multiple of `tol` to the error of the objective.
constexpr double kDriftShare = 4;
constexpr double kLargestDriftTol = 0x1p-18;
// No dense matrix has more rows than this.
constexpr Index kLargestFactor = 1056;

struct LowerBound {
  Lanes measured;  // As if the arithmetic were exact.
  Lanes proved;

  void raise(Mask lanes, const LowerBound& other) {
    measured = lanes ? max(other.measured, measured) : measured;
    proved = lanes ? max(other.proved, proved) : proved;
  }
};

// What a point's gap should come down to.
struct Goal {
  Lanes objective;
  Lanes scale;  // The part of the objective that `tol` is relative to.
  Lanes tol;

  [[nodiscard]] Lanes allowance() const { return tol * scale + 16 * kEpsilon * objective; }
  [[nodiscard]] Mask is_met(const LowerBound& bound) const {
    return (objective - bound.measured <= allowance()) &
           (objective - bound.proved <=
            allowance() +
                (kRoundingShare / 1024 + 2 * kDriftShare * min(tol, kZero + kLargestDriftTol)) *
                    scale);
  }
};

enum class Effort {
  kQuick,    // B holds the intercepts, and errors are bounded by norms.
  kCareful,  // B holds all entries that are not firmly at a kink or a bound. Errors are by row.
  kLenient,  // It also gives room to rows that have none, and leaves out those of negligible slope.
};

// Returns the nearest to the optimal gradient that the errors allow.
inline Vector forgiven(const UncertainGradient& g, ConstSpan optimal) {
  Vector moved(optimal.size());
  for (size_t t = 0; t < moved.size(); ++t) {
    moved[t] = clip(optimal[t], g.value[t] - g.errors[t], g.value[t] + g.errors[t]);
  }
  return moved;
}

class Certificate {
 public:
  // The tangents are at x. `at` may give their sums, if they are those of the loss itself. Only the
  // quick certificate takes sums in single precision.
  Certificate(Problem& problem, ConstSpan x, const Tangents& tangents, const Evaluation* at,
              const Goal& goal, Effort effort)
      : problem_(problem),
        design_(problem.design()),
        x_(x),
        budget_(max(goal.tol, broadcast(kLeastBudget)) * goal.scale),
        effort_(effort),
        is_absorbed_(problem.size(), kNone),
        spreads_(problem.size()) {
    const Lanes leniency = clip(goal.tol / 16, kZero + kLeastLeniency, kZero + kLeastBudget);
    const Tangents used = effort == Effort::kLenient ? lenient(tangents, leniency) : tangents;
    const Loss& loss = problem.loss();
    const bool has_sums = at != nullptr && effort == Effort::kQuick &&
                          (!design_.has_intercept() || loss.room_for_curvature() > 0);
    has_sums ? take_sums(*at) : add_up(used, effort == Effort::kLenient ? nullptr : at);
    if (effort == Effort::kQuick) bound_errors_by_norms(at);
    if (effort != Effort::kQuick) bound_errors_by_row(used);
    // Scaled tangents aim for the scaled optimal gradient.
    const Lanes share =
        effort == Effort::kLenient && !problem.loss().is_softmax() ? 1 - leniency : kOne;
    Vector unscaled(problem.size());
    add_multiple(1 / share, gradient_.value, unscaled);
    optimal_ = problem.penalty.optimal_gradient(x, unscaled);
    for (Lanes& entry : optimal_.value) entry *= share;
    forgiven_ = forgiven(gradient_, optimal_.value);
    for (Index t = 0; t < problem.size() && at != nullptr; t += design_.columns()) {
      add_multiple(at->gradient_drift, design_.norms(), Span(gradient_.errors).subspan(t));
    }
    if (!has_sums) {
      correct();
    } else if (design_.has_intercept()) {
      correct_intercepts(*at);
    }
  }

  [[nodiscard]] LowerBound bound() const {
    const double relative = relative_error(problem_);
    const Lanes measured = bound({forgiven_, Vector(problem_.size())}, measured_eta_, 0);
    const Lanes proved = bound(gradient_, eta_, relative) - value_error_;
    // No loss is negative, so zero is a bound too. It also replaces a NaN.
    const Mask holds = eta_ * eta_ <= budget_;
    return {holds ? max(measured, max(proved, kZero)) : kZero, holds ? max(proved, kZero) : kZero};
  }

 private:
  static constexpr double kLeastBudget = 0x1p-24;
  static constexpr double kLeastLeniency = 0x1p-40;
  static constexpr double kNegligibleSlope = 0x1p-20;
  static constexpr double kClearPivot = 0x1p-32;

  [[nodiscard]] Lanes bound(UncertainGradient g, Lanes eta, double rounding) const {
    const Penalty& r = problem_.penalty;
    for (Index t = 0; t < r.size(); ++t) {
      const Lanes optimal = optimal_.value[t];
      g.value[t] = is_absorbed_[t] ? optimal : g.value[t];
      g.errors[t] = (is_absorbed_[t] ? rounding * abs(optimal) : g.errors[t]) + eta * spreads_[t];
    }
    const Lanes minorant = value_ - eta * (eta + distance_);
    const Lanes penalty = r.value(x_);
    const Lanes missing = shortfall(r, x_, minorant, std::move(g), rounding);
    return minorant + penalty - missing - rounding * (value_size_ + penalty + abs(missing));
  }

  // Scales every tangent down a little. One that has no room can then be scaled either way.
  [[nodiscard]] Tangents lenient(const Tangents& tangents, Lanes leniency) const {
    if (problem_.loss().is_softmax()) return tangents;
    const Lanes usual = problem_.over_rows(1, [&](const Block& block) {
      problem_.for_tangents(block, tangents, [&](Index, Index i, Lanes&, const Tangent& at) {
        block.sums[0] += problem_.weights(0, i) * abs(at.slope);
      });
    })[0];
    return [=](Index k, Index first, std::span<Tangent> each) {
      tangents(k, first, each);
      for (Tangent& at : each) {
        const Lanes size = abs(at.slope);
        const Mask is_kept = (size > kNegligibleSlope * usual) | (at.room > usual);
        const Lanes share = is_kept ? 1 - leniency : kZero;
        const Mask is_scaled = at.room < leniency * size;
        at = {share * at.value, share * at.slope, is_scaled ? kInfinite : share * at.curvature,
              share * max(at.room, leniency * size),
              is_scaled ? abs(at.value) / size : at.distance};
      }
    };
  }

  // Sums the minorant, and leaves D in the problem's `row_numbers`.
  void add_up(const Tangents& tangents, const Evaluation* at) {
    enum : Index { kLargest, kValue, kSize, kSlopes, kDistances, kCount };
    gradient_.value = at != nullptr ? at->gradient : Vector(problem_.size());
    const Pass pass{.gradient = at != nullptr ? Span() : gradient_.value,
                    .outputs = problem_.outputs(),
                    .sums = kCount,
                    .maxima = 1};
    const Lanes inverse = 1 / budget_;
    const Vector sums = design_.pass(pass, [&](const Block& block) {
      std::array<Lanes, kCount> own{};
      problem_.for_tangents(block, tangents, [&](Index k, Index i, Lanes& slope, const Tangent& t) {
        const Lanes w = problem_.weights(0, i);
        const Lanes room = w * t.room;
        const Lanes D = room > 0 ? min(w * t.curvature, room * room * inverse) : kZero;
        problem_.row_numbers[problem_.place(k, i)] = D;
        slope = w * problem_.signs(k, i) * t.slope;
        block.sums[kLargest] = max(block.sums[kLargest], D);
        own[kValue] += w * t.value;
        own[kSize] += w * abs(t.value);
        own[kSlopes] += slope * slope;
        own[kDistances] += D * t.distance * t.distance;
      });
      add_multiple(kOne, own, block.sums);
    });
    value_ = sums[kValue];
    value_size_ = sums[kSize];
    largest_root_ = sqrt(sums[kLargest]);
    distance_ = sqrt(sums[kDistances]);
    slope_norm_ = sqrt(sums[kSlopes]);
  }

  void take_sums(const Evaluation& at) {
    gradient_.value = at.gradient;
    value_ = value_size_ = at.loss;
    slope_norm_ = at.slope_norm;
    largest_root_ = sqrt(at.curvature_norm);
  }

  void bound_errors_by_norms(const Evaluation* at) {
    const Lanes error = input_error(problem_, x_);
    gradient_.errors = gradient_errors(problem_, slope_norm_);
    value_error_ = slope_norm_ * error + (at != nullptr ? at->drift() : kZero);
    distance_ += largest_root_ * (error + (at != nullptr ? at->input_drift : kZero));
  }

  void bound_errors_by_row(const Tangents& tangents) {
    gradient_.errors.resize(problem_.size());
    const Vector sums = over_sizes(problem_, x_, tangents, gradient_.errors, 2,
                                   [&](Index k, Index i, Lanes& size, const Tangent& at, Span own) {
                                     const Lanes slope = problem_.weights(0, i) * abs(at.slope);
                                     own[0] += slope * size;
                                     own[1] +=
                                         problem_.row_numbers[problem_.place(k, i)] * size * size;
                                     size = slope;
                                   });
    for (Lanes& error : gradient_.errors) error *= relative_error(problem_);
    value_error_ = input_units(problem_) * sums[0];
    distance_ += input_units(problem_) * sqrt(sums[1]);
  }

  // Returns the entries of x that M has rows for, and its diagonal term: infinity outside B.
  [[nodiscard]] std::pair<std::vector<Index>, Vector> choose_block() const {
    const Penalty& r = problem_.penalty;
    const double margin = effort_ == Effort::kLenient ? 0x1p20 : 1;
    std::vector<Index> places;
    Vector diagonal;
    for (Index t = 0; t < r.size(); ++t) {
      if (effort_ == Effort::kQuick && t % design_.columns() < design_.features()) continue;
      const Mask is_outside = r.is_fixed[t] | (optimal_.slack[t] > margin * gradient_.errors[t]);
      places.push_back(t);
      diagonal.push_back(is_outside ? kInfinite : r.l2[t]);
    }
    return {places, diagonal};
  }

  // What costs nothing must be absorbed, and so comes first. Next come the columns whose rows have
  // least room: of columns that cancel, the last is dropped only if it is not far smaller.
  [[nodiscard]] std::vector<Index> pivot_order(const Hessian& H,
                                               const std::vector<Index>& places) const {
    std::vector<std::tuple<bool, double, Index>> keyed;
    for (Index a = 0; const Index t : places) {
      const Lanes room = ratio(sqrt(H(a, a)), design_.norms()[t % design_.columns()]);
      keyed.emplace_back(!any(problem_.penalty.costs_nothing(t)),
                         fold(is_finite(room) ? room : kZero, min), a);
      ++a;
    }
    std::ranges::sort(keyed);
    std::vector<Index> order(keyed.size());
    std::ranges::transform(keyed, order.begin(), [](const auto& key) { return std::get<2>(key); });
    return order;
  }

  // Finds η with no pass. Where room is a fixed share of the curvature, D can be w · curvature, and
  // then each output's slopes change by the same multiple of it.
  void correct_intercepts(const Evaluation& at) {
    Lanes squares = kZero;
    Lanes measured = kZero;
    Lanes steepest = kZero;  // The largest of those multiples.
    for (Index k = 0; k < problem_.outputs(); ++k) {
      const Index t = problem_.intercept_of(k);
      const Lanes residual = 1.25 * (abs(gradient_.value[t]) + gradient_.errors[t]);
      squares += residual * residual / at.curvature_sums[k];
      measured += forgiven_[t] * forgiven_[t] / at.curvature_sums[k];
      steepest = max(residual / at.curvature_sums[k], steepest);
      is_absorbed_[t] = kAll;
    }
    eta_ = steepest <= problem_.loss().room_for_curvature() ? sqrt(squares) : kInfinite;
    measured_eta_ = sqrt(measured);
    const Lanes spread = ratio(steepest, eta_) * at.curvature_norm;
    for (Index t = 0; t < problem_.size(); ++t) {
      spreads_[t] = is_absorbed_[t] ? kZero : spread * design_.norms()[t % design_.columns()];
    }
  }

  // Finds η, and which entries the correction absorbs.
  void correct() {
    if (effort_ == Effort::kQuick && !design_.has_intercept()) return;
    auto [places, diagonal] = choose_block();
    const Masks is_collinear = effort_ == Effort::kLenient ? drop_collinear(diagonal) : Masks();
    const Index size = std::ssize(places);
    const ConstSpan D = problem_.row_numbers.span();
    const double relative = relative_error(problem_);
    Hessian H(problem_, problem_.outputs(), effort_ == Effort::kQuick);
    H.form(D);
    Factor factor;
    factor.set_order(pivot_order(H, places));
    Vector roots;
    // Returns the lanes in which the factor holds M to within a quarter, and those with a loss.
    const auto factorize = [&, &diagonal = diagonal](double least_pivot) {
      factor.factorize(H, diagonal, {}, least_pivot);
      roots = factor.inverse_roots(size);
      Lanes condition = kZero;
      Mask has_dropped = kNone;
      for (Index a = 0; a < size; ++a) {
        condition += roots[a] > 0 ? roots[a] * sqrt(H(a, a) + diagonal[a]) : kZero;
        has_dropped |= (roots[a] == 0) & is_finite(diagonal[a]) & (H(a, a) > 0);
      }
      return std::pair(relative * condition * (H.root() != nullptr ? kOne : condition) < 0.1,
                       has_dropped);
    };
    auto [is_sound, has_dropped] = factorize(kClearPivot);
    if (effort_ != Effort::kQuick && any(~is_sound | has_dropped)) {
      H.form_root(D);
      is_sound = factorize(0x1p14 * relative * relative).first;
    }

    for (Index t = 0; t < problem_.size(); ++t) {
      spreads_[t] = largest_root_ * design_.norms()[t % design_.columns()];
    }
    Vector residual(size);
    Vector forgiven_residual(size);
    Lanes error = kZero;
    for (Index a = 0; a < size; ++a) {
      const Index t = places[a];
      is_absorbed_[t] = roots[a] > 0;
      if (effort_ == Effort::kLenient) {  // What stands in for a collinear column must be absorbed.
        const Mask is_costless = problem_.penalty.costs_nothing(t);
        is_sound &= is_absorbed_[t] | ~(is_costless & is_finite(diagonal[a]));
        is_absorbed_[t] |= is_collinear[t];
        optimal_.value[t] = is_costless ? kZero : optimal_.value[t];
      }
      spreads_[t] = sqrt(is_absorbed_[t] ? problem_.penalty.l2[t] : H(a, a));
      residual[a] = gradient_.value[t] - optimal_.value[t];
      forgiven_residual[a] = forgiven_[t] - optimal_.value[t];
      error += roots[a] > 0 ? roots[a] * gradient_.errors[t] : kZero;
    }
    eta_ = is_sound ? 1.25 * (factor.inverse_norm(residual) + error) : kInfinite;
    measured_eta_ = min(factor.inverse_norm(forgiven_residual), factor.inverse_norm(residual));
  }

  // Takes out of B, and marks, the costless columns that others repeat on all rows that count. A
  // gradient that is zero on the others is zero on them too.
  [[nodiscard]] Masks drop_collinear(Vector& diagonal) const {
    Masks columns(problem_.size());
    for (Index t = 0; t < problem_.size(); ++t) {
      columns[t] = problem_.penalty.costs_nothing(t) & is_finite(diagonal[t]);
    }
    NullSpace unseen(problem_, problem_.row_numbers.span(), columns, kZero);
    unseen.drop_unconfirmed(problem_, problem_.row_numbers.span());
    columns = unseen.is_dependent();
    for (Index t = 0; t < problem_.size(); ++t) diagonal[t] = columns[t] ? kInfinite : diagonal[t];
    return columns;
  }

  Problem& problem_;
  const Design& design_;
  ConstSpan x_;
  Lanes budget_;
  Effort effort_;
  // Of the minorant at x: its value, the sum of its terms' sizes, and what the inputs' errors cost.
  Lanes value_{}, value_size_{}, value_error_{};
  Lanes slope_norm_{};
  UncertainGradient gradient_;
  OptimalGradient optimal_;
  Vector forgiven_;
  Lanes largest_root_{}, distance_{};  // √max D and √(Σ D distance²)
  Lanes eta_{}, measured_eta_{};
  Masks is_absorbed_;
  Vector spreads_;  // How far the correction may leave each entry of the gradient, for η = 1.
};

// Raises the bound in the open lanes, with more effort up to `most` while some miss their goal.
inline void certify(Problem& problem, ConstSpan x, const Tangents& tangents, const Evaluation* at,
                    const Goal& goal, Effort most, Mask open, LowerBound& bound) {
  for (const Effort effort : {Effort::kQuick, Effort::kCareful, Effort::kLenient}) {
    if (effort > most || !any(open)) return;
    bound.raise(open, Certificate(problem, x, tangents, at, goal, effort).bound());
    open &= problem.size() <= kLargestFactor ? ~goal.is_met(bound) : kNone;
  }
}

}  // namespace jaxerm
