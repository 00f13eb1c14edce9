// Solving one member whose X is wide or sparse.
//
// Each round measures the gap of the whole problem, and then takes Newton's steps on a working set:
// the groups that are not zero, and those nearest to entering. The steps are for a smooth loss and
// a penalty. So between rounds the multipliers of kinks move, as does the regularizer's level: it
// comes down to 1 for a penalty, and seeks the multiplier of a ball.
#pragma once

#include "conclusion.h"
#include "dual_ascent.h"
#include "path.h"
#include "projected_newton.h"

namespace jaxerm::wide {

class Solver {
 public:
  Solver(Problem& rows, const Columns& A, Index member)
      : rows_(rows),
        f_(rows, A, member),
        newton_(f_, A.entries()),
        intercept_newton_(f_, A.intercepts()),
        intercepts_(f_.r.groups().begin(), f_.r.groups().begin() + A.intercepts()) {}

  // A member that `continues` has the rows of the one before, and starts from its solution.
  void load(Index member, bool continues) {
    f_.r.load(member);
    steps_ = 0;
    continues &= f_.call.table(kMaxSteps, member, 1)(0, 0) > 0;
    if (continues && is_feasible() && std::isfinite(f_.at.loss + f_.at.slope_norm)) {
      const bool is_smooth = f_.loss.is_smooth() && !f_.r.has_pieces() && !f_.r.is_ball();
      if (is_smooth && path_.predict(f_)) has_gradient_ = false;
      return;
    }
    path_.forget();
    rows_.load_rows(in_all_lanes(member));
    f_.measure_columns();
    newton_.forget();
    intercept_newton_.forget();
    f_.loss.multipliers = f_.A.over_rows();
    f_.loss.stiffness = 0;
    f_.level = f_.r.is_ball() ? 0 : 1;
    has_gradient_ = false;
    start(member);
    const bool has_jumps =
        f_.loss.is_smooth() && !rows_.loss().has_no_minimum() && !rows_.loss().is_quadratic();
    if (has_jumps && !f_.call.has(kStart) && f_.r.plain_ridge() > 0) {
      f_.level = clip(f_.at.typical_curvature / gentle_curvature(), 1, kHighestRidgeLevel);
    }
  }

  Standing solve(double tol, double max_steps) {
    tol_ = tol;
    aim_ = tol <= kFineTol ? kFineAim * tol : tol / 2;
    max_steps_ = max_steps;
    std::optional<Standing> standing;
    if (DualAscent::serves(f_) && !f_.loss.is_smooth() && max_steps > 0) standing = ascend();
    return standing ? *standing : descend();
  }

  [[nodiscard]] Objective& objective() { return f_; }
  [[nodiscard]] double steps() const { return steps_; }

 private:
  static constexpr Index kFewestCandidates = 64;
  static constexpr Index kMostInnerSteps = 64;  // In a round, which counts as one step.
  // The steps of a round bring their own gap down to this share of the whole.
  static constexpr double kInnerShare = 1.0 / 8;
  static constexpr double kLevelRatio = 4;  // The most that the level falls in a round.
  static constexpr double kMostAscents = 16;
  // Dual ascent gains digits slowly, so it stops at this share of tol.
  static constexpr double kNearlyAll = 0.9;
  static constexpr double kRidgeRatio = 16;
  static constexpr double kHighestRidgeLevel = 0x1p40;
  static constexpr double kStiffening = 3;
  static constexpr double kStiffest = 0x1p30;  // Times the first stiffness.

  [[nodiscard]] bool is_feasible() const {
    for (Index t = 0; t < f_.A.entries() && f_.r.has_pieces(); ++t) {
      if (f_.x[t] < f_.r.of(t, 1).lower || f_.x[t] > f_.r.of(t, 1).upper) return false;
    }
    return true;
  }

  // A start that is worse than the origin gives way to it, unless no step is wanted.
  void start(Index member) {
    const Index outputs = f_.A.outputs();
    const auto move_to = [&](const Table& given) {
      for (Index t = 0; t < f_.A.entries(); ++t) {
        const bool is_intercept = t < f_.A.intercepts();
        double x =
            given(t % outputs, is_intercept ? f_.call.features() : f_.A.feature(t / outputs));
        if (!std::isfinite(x)) x = is_intercept ? rows_.origin[rows_.intercept_of(t)][0] : 0;
        f_.x[t] = clip(x, f_.r.of(t, 1).lower, f_.r.of(t, 1).upper);
      }
      const double shrinkage = f_.r.is_ball() ? std::min(f_.r.radius() / f_.r.norm(f_.x), 1.0) : 1;
      for (Index t = f_.A.intercepts(); t < f_.A.entries(); ++t) f_.x[t] *= shrinkage;
      f_.score(f_.x, f_.at);
      return f_.at.loss + f_.r.own_value(f_.x);
    };
    const Table origin{.otherwise = NAN};
    const double nearest = move_to(origin);
    if (!f_.call.has(kStart)) return;
    const bool may_step = f_.call.table(kMaxSteps, member, f_.call.has(kExact) ? 1 : 0)(0, 0) > 0;
    if (!(move_to(f_.call.of(kStart, member)) <= nearest) && may_step) move_to(origin);
  }

  // Returns a curvature of the loss up to which a plain ridge keeps Newton's method quick: one row
  // can then move its own score by only a few times its slope. Beyond it, rows act as constraints.
  [[nodiscard]] double gentle_curvature() const {
    const auto rows = static_cast<double>(f_.call.rows());
    const double found = 16 * f_.r.plain_ridge() * rows * rows / f_.own_norms.dot(f_.own_norms);
    return found > 0 ? found : kInfinity;
  }

  void differentiate() {
    if (!std::exchange(has_gradient_, true)) f_.differentiate(f_.A.all());
  }

  // Call this when x, the multipliers or the stiffness have changed.
  void rescore() {
    f_.score(f_.x, f_.at);
    has_gradient_ = false;
  }

  [[nodiscard]] double allowance(double tol, double objective) const {
    return tol * f_.scale_of(objective) + 16 * kEpsilon * objective;
  }

  // In a ball, θ is scaled to its surface if it lies outside or if that lowers the loss.
  Standing assess() {
    differentiate();
    const double missing = own_shortfall(f_, f_.forgiven_gradient(), f_.at.minorant);
    Standing standing{1, f_.at.loss + f_.r.own_value(f_.x), f_.at.loss - f_.at.minorant + missing};
    if (const double stretch = f_.r.is_ball() ? f_.r.radius() / f_.r.norm(f_.x) : kInfinity;
        stretch < kInfinity) {
      Scores there = f_.new_scores();
      there.values = stretched_scores(f_, stretch);
      f_.loss.evaluate(there);
      if (stretch < 1 || there.loss < f_.at.loss) {
        standing = {stretch, there.loss, there.loss - f_.at.minorant + missing};
      }
    }
    return standing;
  }

  // Returns nothing if the method runs out of its budget.
  std::optional<Standing> ascend() {
    if (std::exchange(f_.loss.stiffness, 0) > 0) rescore();
    differentiate();
    DualAscent ascent(f_);
    for (double aim = 1.5 * aim_; ascent.has_budget() && steps_ < kMostAscents; aim /= 2) {
      ++steps_;
      ascent.run(aim);
      rescore();
      const Standing standing = assess();
      const double reached = allowance(std::max(aim_, kNearlyAll * tol_), standing.objective);
      if (!(standing.gap > reached) || steps_ >= max_steps_) return standing;
    }
    return {};
  }

  Standing descend() {
    if (!f_.loss.is_smooth()) {
      const double typical = f_.scale_of(rows_.baseline()[0]) + 1e-100;
      first_stiffness_ = f_.loss.stiffness = f_.loss.steepest() * f_.loss.steepest() / typical;
      f_.loss.stiffness = std::min(f_.loss.stiffness, gentle_curvature());
      last_kink_gap_ = kInfinity;
      newton_.forget();
      rescore();
    }
    const double negligible = f_.negligible();
    const Index patience = f_.loss.is_smooth() && !f_.r.is_ball() ? 8 : 32;
    Standing least{1, kInfinity, kInfinity};
    ball_search_ = {};
    bool is_stuck = false;
    for (Index round = 0, idle = 0;; ++round) {
      if (max_steps_ > 0) settle_intercepts();
      const Standing standing = assess();
      const bool gains = (!f_.r.selects() && !f_.r.is_ball() && f_.level > 1) ||
                         standing.gap < 0.9 * least.gap ||
                         standing.objective < least.objective * (1 - 0x1p-40);
      idle = gains ? 0 : idle + 1;
      if (gains) least.gap = std::min(least.gap, standing.gap);
      least.objective = std::min(least.objective, standing.objective);
      const double allowed = allowance(idle > 0 ? tol_ : aim_, standing.objective);
      if ((standing.gap <= allowed && allowed < kInfinity) || standing.objective <= negligible ||
          idle == patience || steps_ >= max_steps_) {
        return standing;
      }
      const double inner = adjust(standing, round == 0, is_stuck);
      const bool is_final = f_.loss.is_smooth() && !f_.r.is_ball() && f_.level == 1;
      const double outer = std::min(outer_gap(standing), 2 * inner);
      ++steps_;
      is_stuck = !take_steps(inner, is_final ? allowed / 2 : kInnerShare / 2 * outer);
      if (f_.r.has_pieces() || idle > 0) rescore();
    }
  }

  // The certificate needs the intercepts' gradient to be zero but for rounding.
  void settle_intercepts() {
    const Selection selection = f_.selection_of(intercepts_);
    double least = kInfinity;
    for (Index left = 64; left > 0; --left) {
      const double tau = imbalance(f_, 0);
      if (!(tau > 16 * kEpsilon) || (tau < 0x1p-36 && tau > least / 2)) return;
      least = std::min(least, tau);
      f_.differentiate(selection);
      has_gradient_ = false;
      if (intercept_newton_.step(intercepts_, 0x1p-10) < 0) return;
    }
  }

  // The share by which θ exceeds the ball's radius, and what that is worth to first order.
  [[nodiscard]] double excess() const { return f_.r.norm(f_.x) / f_.r.radius() - 1; }
  [[nodiscard]] double ball_gap() const {
    return std::abs(excess()) * f_.r.radius() * f_.r.dual_norm({f_.gradient, 0});
  }

  // Returns the gap that the level and the multipliers leave, against which steps are measured. In
  // a ball, steps must fix the norm more closely than it misses the radius.
  [[nodiscard]] double outer_gap(const Standing& standing) const {
    const double whole = std::min(standing.gap, standing.objective);
    if (!f_.r.is_ball() || !f_.loss.is_smooth()) return whole;
    return std::min(whole, std::min(std::abs(excess()), 1.0) * ball_gap());
  }

  // Moves the level or the multipliers if that is due. Returns the gap that steps can then close.
  double adjust(const Standing& standing, bool is_first, bool is_stuck) {
    if (!f_.r.is_ball()) {
      const double least =
          std::max(f_.r.selects() ? f_.r.balanced_level(f_.near(1), f_.x, f_.gradient) / kLevelRatio
                                  : f_.level / kRidgeRatio,
                   1.0);
      f_.level = is_first ? least : std::min(least, f_.level);
      if (f_.level == 1 && f_.loss.is_smooth()) return standing.gap;
    } else if (!(f_.level > 0)) {
      const double pull = f_.r.dual_norm({f_.gradient, 0});
      f_.level = f_.r.selects() ? pull / 2 : pull / f_.r.radius();
    }
    const double inner = f_.inner_gap(f_.near(f_.level));
    if (!is_stuck && inner > kInnerShare * outer_gap(standing)) return inner;
    const double kink_gap = f_.at.loss - f_.at.minorant;

    if (f_.r.is_ball() && (f_.loss.is_smooth() || ball_gap() > kink_gap / 4)) {
      f_.level = ball_search_.next(f_.level, excess());
    } else if (!f_.loss.is_smooth()) {
      ball_search_.last_logarithm = NAN;
      f_.loss.update_multipliers(f_.at);
      if (kink_gap > std::exchange(last_kink_gap_, kink_gap) / kStiffening) {
        f_.loss.stiffness = std::min(kStiffening * f_.loss.stiffness, kStiffest * first_stiffness_);
      }
      f_.loss.evaluate(f_.at);
      f_.differentiate(f_.A.all());
    }
    return f_.inner_gap(f_.near(f_.level));
  }

  // Returns the working set, and whether it holds every group that would enter now.
  [[nodiscard]] std::pair<Groups, bool> choose_working_set() const {
    Groups chosen;
    std::vector<std::pair<double, Index>> candidates;
    const Groups& groups = f_.near(f_.level);
    for (Index k = 0; k < std::ssize(groups); ++k) {
      const Regularizer::Terms r = f_.r.of(groups[k].first, f_.level);
      const double pull = Regularizer::pull(groups[k], r, f_.x, f_.gradient);
      if (groups[k].norm(f_.x) > 0 || (r.l1 == 0 && r.lower < r.upper)) {
        chosen.push_back(groups[k]);
      } else if (pull > Regularizer::kNear * r.l1) {
        candidates.emplace_back((r.l1 - pull) / groups[k].norm(f_.own_norms), k);
      }
    }
    const Index most = std::max(kFewestCandidates, std::ssize(chosen));
    bool is_whole = true;
    if (std::ssize(candidates) > most) {
      std::nth_element(candidates.begin(), candidates.begin() + most, candidates.end());
      is_whole = candidates[most].first >= 0;
      candidates.resize(most);
    }
    for (const auto& candidate : candidates) chosen.push_back(groups[candidate.second]);
    std::ranges::sort(chosen, {}, &Group::first);
    return {std::move(chosen), is_whole};
  }

  // Steps on a working set until its gap, which is `gap` for all groups, comes down to `target`.
  // Returns false if it ends for want of progress.
  bool take_steps(double gap, double target) {
    const bool selects = f_.r.selects();
    const auto [chosen, is_whole] = selects ? choose_working_set() : std::pair(Groups(), true);
    const Selection columns = f_.selection_of(chosen);
    const Groups& working = selects ? chosen : f_.r.groups();
    if (selects) gap = f_.inner_gap(working);
    if (!is_whole) target = std::max(target, kInnerShare * gap);
    double least = gap;
    double objective = f_.at.loss + f_.r.value(f_.x, f_.level);
    for (Index step = 0, idle = 0; step < kMostInnerSteps; ++step) {
      // The gap is of first order in the gradient's error with ℓ1 terms, and otherwise of second.
      const double needed = selects ? target / gap : std::sqrt(target / gap);
      const bool is_exact = rows_.loss().is_quadratic() && !f_.r.has_pieces();
      const double useful = is_exact ? 0 : std::sqrt(gap / (f_.at.loss + gap)) / 2;
      const double fall = newton_.step(
          working, clip(std::max(needed / 2, useful), ProjectedNewton::kFinestAccuracy, 0.1));
      if (fall < 0) return false;
      objective = std::max(objective - fall, f_.at.loss);
      f_.differentiate(selects ? columns : f_.A.all());
      // The intercepts' share of the gap is of second order in their imbalance.
      gap = f_.inner_gap(working) + std::pow(std::min(imbalance(f_, 0), 1.0), 2) * objective;
      if (!(gap > target)) break;
      idle = gap < least / 2 || fall > 0x1p-44 * objective ? 0 : idle + 1;
      if (idle == 4) return false;
      least = std::min(least, gap);
    }
    return true;
  }

  // The secant method for the logarithm of a ball's multiplier. Its steps are limited, and the
  // limit is halved whenever the norm crosses the radius, since the norms are only approximate.
  struct BallSearch {
    double next(double level, double excess) {
      const double logarithm = std::log(level);
      if (!std::isnan(last_logarithm))
        slope = (excess - last_excess) / (logarithm - last_logarithm);
      limit = excess * last_excess < 0 ? limit / 2 : std::min(1.5 * limit, std::log(kLevelRatio));
      // Where the norm seems flat, the steps grow.
      const double blind =
          std::isnan(last_logarithm) ? limit : 4 * std::abs(logarithm - last_logarithm);
      const double step = slope < 0 ? -excess / slope : sign(excess) * blind;
      last_excess = excess;
      last_logarithm = logarithm;
      return level * std::exp(clip(step, -limit, limit));
    }

    double last_logarithm = NAN, last_excess = 0, slope = -0.5, limit = 1;
  };

  Problem& rows_;
  Objective f_;
  ProjectedNewton newton_, intercept_newton_;
  Path path_;
  Groups intercepts_;
  bool has_gradient_ = false;  // Whether all of it is up to date.
  double tol_ = 0, aim_ = 0, max_steps_ = 0, steps_ = 0;
  double first_stiffness_ = 0, last_kink_gap_ = 0;
  BallSearch ball_search_;
};

}  // namespace jaxerm::wide
