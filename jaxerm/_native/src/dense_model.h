// The model whose H is a dense Hessian. It serves every regularizer.
//
// Under a ridge, z is one linear solve. With kinks or bounds, sweeps of coordinate descent, which
// let entries come and go, alternate with Newton steps on the free entries, which ill-conditioning
// cannot slow.
#pragma once

#include "factor.h"
#include "model.h"

namespace jaxerm {

class DenseModel final : public Model {
 public:
  explicit DenseModel(Problem& problem)
      : problem_(problem),
        r_(problem.penalty),
        size_(problem.size()),
        H_(problem, problem.outputs()) {}

  // The time that forming and factorising H takes, in passes over X.
  static double cost(const Problem& problem, bool pooled = false) {
    const Design& design = problem.design();
    const auto outputs = static_cast<double>(problem.outputs());
    const double grams = problem.loss().is_softmax() ? outputs * (outputs - 1) / 2 : outputs;
    const double work = grams * (pooled ? design.pooled_cost() : design.gram_cost()) +
                        std::pow(static_cast<double>(problem.size()), 3) / 6;
    return work / (design.pass_cost(problem.outputs()) + kStepOverhead);
  }
  static bool is_cheap(const Problem& problem) { return cost(problem) <= kCheapHessian; }

  // With roots, H is factorised by QR, and formed at every step.
  void use_roots(bool uses) { uses_roots_ = uses; }

  void forget() override {
    is_formed_ = false;
    suits_single_ = true;
    pooled_ = 0;
  }

  // Members on one X first try the Hessian of their mean curvature, which is cheaper.
  void refresh(const Evaluation& at, double steps_left, Precision least) override {
    const bool is_fresh = uses_roots_ || is_cheap(problem_);
    pooled_ = steps_left == 0 ? 0 : pooled_;
    const bool pools = problem_.design().layout() == Layout::kSharedDesign && !is_fresh &&
                       !problem_.loss().is_softmax() && pooled_ < kMostPooled;
    const bool may_wait = is_fresh ? steps_left == 1 : steps_left <= cost(problem_, pools) + 1;
    if (is_formed_ && may_wait && !uses_roots_ && !(H_.is_single() && least == Precision::kDouble))
      return;
    pooled_ += pools ? 1 : 0;
    pooled_sums_ = pools ? at.curvature_sums : Vector();
    form(suits_single_ && !problem_.loss().is_quadratic() ? least : Precision::kDouble);
  }

  void expand(ConstSpan x, ConstSpan g) override {
    z_.assign(x.begin(), x.end());
    gradient_.assign(g.begin(), g.end());
    noise_.assign(size_, kZero);
    if (!r_.has_pieces) return;
    Lanes largest = kZero;
    for (Index t = 0; t < size_; ++t)
      largest = max(ratio(abs(g[t]), noise_[t] = sqrt(H_(t, t))), largest);
    for (Lanes& noise : noise_) noise *= 64 * kEpsilon * largest;
  }

  // It starts from the latest z.
  Vector minimize(Lanes tie, Mask open) override {
    if (!r_.has_pieces) {
      Vector z = z_;
      add_multiple(-kOne, newton_step().first, z);
      return z;
    }
    Mask is_blocked = kNone;
    Mask is_curved = kNone;  // Whether the latest Newton step was on groups, and still gained.
    Lanes largest_gain = kZero;
    for (Index round = 0; round < kRoundsPerEntry * size_ + kLeastRounds; ++round) {
      problem_.design().call().stop_if_interrupted();
      // While some lanes only drop entries the others wait, so that the factor can be updated.
      const bool is_dropping = any(open & is_blocked);
      Mask changed = is_dropping ? kNone : sweep(open, tie);
      if (round > 0 && !is_dropping) open &= changed | is_curved;
      if (!any(open)) break;
      // A sweep takes 6/size of the time of a factorisation.
      for (Index more = size_ / 12; more > 0 && any(changed); --more) changed = sweep(changed, tie);
      const auto [step, slope] = newton_step();
      const Lanes gain = dot(step, slope);
      const Mask moves = is_dropping ? open & is_blocked : open;
      is_blocked = moves & descend(step, moves);
      largest_gain = is_blocked ? largest_gain : max(largest_gain, gain);
      is_curved = r_.groups.empty() ? kNone : gain > kSettledGain * largest_gain;
      open &= ~moves | is_blocked |
              ~(gain < kEpsilon * largest_gain);  // Only rounding is left to gain.
    }
    return z_;
  }

  void solve(Span v) const override { factor_.solve(v); }
  [[nodiscard]] Vector exact_change(ConstSpan step) const override {
    Vector change(is_exact_ ? size_ : 0);
    for (Index t = 0; t < std::ssize(change); ++t) {
      if (any(step[t] != 0)) add_multiple(step[t], H_.row(t), change);
    }
    return change;
  }
  [[nodiscard]] double patience() const override { return 3; }

 private:
  static constexpr double kStepOverhead = 2e4;
  // A Hessian that costs no more passes than this is formed at every step but the last.
  static constexpr double kCheapHessian = 3.5;
  // Members that need more pooled Hessians than this differ too much to share one.
  static constexpr Index kMostPooled = 6;
  static constexpr Index kRoundsPerEntry = 4;
  static constexpr Index kLeastRounds = 16;
  static constexpr double kSettledGain = 0x1p-20;
  static constexpr Index kMostHalvings = 30;
  static constexpr Index kMostShrinkings = 64;

  void form(Precision precision) {
    const ConstSpan curvatures = model_curvatures(problem_);
    const bool pools = !pooled_sums_.empty();
    pools ? H_.form_pooled(curvatures, pooled_sums_, precision) : H_.form(curvatures, precision);
    if (uses_roots_) H_.form_root(curvatures);
    is_formed_ = true;
    is_exact_ = problem_.loss().is_quadratic() && (!pools || problem_.weights.is_shared());
    diagonal_.clear();
  }

  // Moves one entry, and the model's gradient with it.
  void set(Index t, Lanes value) {
    const Lanes change = value - z_[t];
    z_[t] = value;
    if (any(change != 0)) add_multiple(change, H_.row(t), gradient_);
  }

  // Tells on which piece of its term a value lies.
  [[nodiscard]] Lanes piece(Index t, Lanes value) const {
    const Lanes side = r_.l1[t] > 0 ? sign(value) : kZero;
    return value <= r_.lower[t] ? -2 * kOne : (value >= r_.upper[t] ? 2 * kOne : side);
  }

  // Minimises over each entry or group in turn. Marks the lanes in which one changed its piece.
  Mask sweep(Mask open, Lanes tie) {
    Mask changed = kNone;
    for (const std::vector<Index>& group : r_.groups) changed |= shrink(group, open, tie);
    for (Index t = 0; t < size_ && r_.groups.empty(); ++t) {
      const Lanes l1 = r_.l1[t];
      const Lanes whole = H_(t, t) + r_.l2[t];
      const Lanes descent = H_(t, t) * z_[t] - gradient_[t];
      const Lanes shrunk = whole > 0 ? (descent - l1 * sign(descent)) / whole : z_[t];
      const Lanes best =
          clip((l1 > 0) & (abs(descent) < l1 * (1 + tie) + noise_[t]) ? kZero : shrunk, r_.lower[t],
               r_.upper[t]);
      const Lanes value = open & ~r_.is_fixed[t] ? best : z_[t];
      changed |= piece(t, value) != piece(t, z_[t]);
      set(t, value);
    }
    return changed;
  }

  // Takes a proximal gradient step in one group. The trace bounds the curvature.
  Mask shrink(const std::vector<Index>& group, Mask open, Lanes tie) {
    const Lanes strength = r_.l1[group[0]];
    const Index size = std::ssize(group);
    Lanes trace = kZero;
    for (const Index t : group) trace += H_(t, t);
    Vector descent;
    Lanes pull = kZero;  // Away from zero, as far as the bounds allow.
    Mask may_be_zero = kAll;
    Mask was_zero = kAll;
    for (const Index t : group) {
      const Lanes own = descent.emplace_back(trace * z_[t] - gradient_[t]);
      pull += (own > 0 ? r_.upper[t] : r_.lower[t]) == 0 ? kZero : own * own;
      may_be_zero &= (r_.lower[t] <= 0) & (r_.upper[t] >= 0);
      was_zero &= z_[t] == 0;
    }
    pull = sqrt(pull);
    const Mask is_zero = may_be_zero & (pull <= strength * (1 + tie) + noise_[group[0]]);

    // The step ends at z = clip(factor · descent), where 1/factor = trace + strength/‖z‖.
    Lanes factor = is_zero ? kZero : ratio(may_be_zero ? 1 - strength / pull : kOne, trace);
    Vector z(size);
    for (Index round = 0; round < kMostShrinkings; ++round) {
      for (Index a = 0; a < size; ++a)
        z[a] = clip(factor * descent[a], r_.lower[group[a]], r_.upper[group[a]]);
      const Lanes length = sqrt(dot(z, z));
      const Lanes last =
          std::exchange(factor, strength > 0 ? ratio(length, trace * length + strength) : factor);
      if (!any(abs(factor - last) > 0x1p-30 * factor)) break;
    }
    open &= (strength > 0) | (trace > 0);
    Mask changed = (strength > 0) & (is_zero != was_zero);
    for (Index a = 0; a < size; ++a) {
      const Index t = group[a];
      const Lanes value = open & ~r_.is_fixed[t] ? z[a] : z_[t];
      changed |= (abs(piece(t, value)) == 2) != (abs(piece(t, z_[t])) == 2);
      set(t, value);
    }
    return open & changed;
  }

  // Factorises on the present pieces. Returns false if that needs more than single precision.
  bool factorize() {
    // Damped, dependent columns with ℓ1 terms give a long step, which ends at a zero and so drops
    // one. Other dependent columns stay where they are, since rounding alone would move them.
    const double lost = 4 * Factor::lost_pivot(H_);
    const Masks is_held = r_.is_held(z_);
    Vector diagonal(size_);
    for (Index t = 0; t < size_; ++t) {
      diagonal[t] =
          is_held[t] ? kInfinite : r_.l2[t] + (r_.l1[t] > 0 ? 64 * lost * H_(t, t) : kZero);
    }
    bool only_holds_more = r_.groups.empty() && !diagonal_.empty();
    for (Index t = 0; t < size_ && only_holds_more; ++t) {
      only_holds_more = !any(~is_held[t] & (diagonal[t] != diagonal_[t]));
    }
    only_holds_more ? factor_.drop(is_held)
                    : factor_.factorize(H_, diagonal, r_.group_curvature(z_), lost);
    diagonal_ = diagonal;
    if (only_holds_more || !H_.is_single()) return true;
    return suits_single_ = factor_.suits_single(H_);
  }

  // Returns Newton's step on the present pieces, to be subtracted, and the slope that it answers.
  std::pair<Vector, Vector> newton_step() {
    while (!factorize()) form(Precision::kDouble);
    Vector slope = r_.gradient(z_);
    add_multiple(kOne, gradient_, slope);
    Vector step = slope;
    factor_.solve(step);
    return {step, slope};
  }

  // Moves along Newton's step, up to the end of a piece. Marks the lanes that stop short.
  Mask descend(ConstSpan step, Mask open) {
    Vector ends(size_);    // Where each entry's piece ends,
    Vector limits(size_);  // and at what length of the step.
    for (Index t = 0; t < size_; ++t) {
      const Mask meets_zero = r_.groups.empty() ? (r_.l1[t] > 0) & (step[t] * z_[t] > 0) : kNone;
      const Lanes bound = step[t] > 0 ? r_.lower[t] : r_.upper[t];
      ends[t] = meets_zero & ~(bound * z_[t] > 0 && is_finite(bound)) ? kZero : bound;
      limits[t] = step[t] != 0 ? (z_[t] - ends[t]) / step[t] : kInfinite;
    }
    for (const std::vector<Index>& group : r_.groups) {  // A group ends abreast of zero.
      Lanes squares = kZero;
      Lanes inward = kZero;
      for (const Index t : group) {
        squares += z_[t] * z_[t];
        inward += z_[t] * step[t];
      }
      Mask stops = (r_.l1[group[0]] > 0) & (inward > 0);
      for (const Index t : group)
        stops &= (r_.lower[t] <= 0) & (r_.upper[t] >= 0) & (squares <= limits[t] * inward);
      for (const Index t : group) {
        ends[t] = stops ? kZero : ends[t];
        limits[t] = stops ? squares / inward : limits[t];
      }
    }
    Lanes length = kOne;
    for (const Lanes limit : limits) length = min(limit, length);
    Vector moved(size_);
    for (Index halvings = 0; halvings <= kMostHalvings; ++halvings) {
      for (Index t = 0; t < size_; ++t) {
        moved[t] = limits[t] <= length ? ends[t] : z_[t] - length * step[t];
      }
      const Mask rises = r_.groups.empty() ? kNone : open & raises_model(moved);
      if (!any(rises)) break;
      length = rises ? length / 2 : length;
    }
    r_.clip_to_bounds(moved);
    for (Index t = 0; t < size_; ++t) set(t, open ? moved[t] : z_[t]);
    Mask is_blocked = kNone;
    for (const Lanes limit : limits) is_blocked |= limit <= length;
    return is_blocked;
  }

  // A group's term is not quadratic, so Newton's step may overshoot.
  [[nodiscard]] Mask raises_model(ConstSpan moved) const {
    Vector change(moved.begin(), moved.end());
    add_multiple(-kOne, z_, change);
    Lanes rise = r_.change(z_, moved) + dot(gradient_, change);
    for (Index t = 0; t < size_; ++t) {
      if (any(change[t] != 0)) rise += change[t] * dot(H_.row(t), change) / 2;
    }
    return rise > 64 * kEpsilon * r_.value(change);
  }

  Problem& problem_;
  const Penalty& r_;
  Index size_;
  Hessian H_;
  bool is_formed_ = false, is_exact_ = false, uses_roots_ = false, suits_single_ = true;
  Index pooled_ = 0;    // How many pooled Hessians the present members have tried.
  Vector pooled_sums_;  // The members' sums of curvatures, if H is pooled.
  Factor factor_;
  Vector diagonal_;  // That with which H was factorised, if it was.
  Vector z_, gradient_;
  Vector noise_;  // In the gradient, as steps update it. No entry leaves zero for less.
};

}  // namespace jaxerm
