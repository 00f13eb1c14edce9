// For the derivative of a smooth loss under a penalty: the support of the exact solution, and the
// KKT system on it. Held entries are never multiplied.
#pragma once

#include "projected_newton.h"

namespace jaxerm::wide {

// Returns the place of entry t of x in a table that is laid out as kStart.
inline std::pair<Index, Index> place_in_table(const Objective& f, Index t) {
  const Selection::Entry& entry = f.A.all().entries[t];
  return {entry.output, t < f.A.intercepts() ? f.call.features() : f.A.feature(entry.column)};
}

class Support {
 public:
  // The objective's point is the solution, and its gradient is up to date.
  explicit Support(Objective& objective) : f_(objective), newton_(f_, f_.A.entries()) {}

  // Takes a whole Newton step, unless that leaves the support. A gap at the level of rounding still
  // allows x an error along flat directions, which a derivative would amplify.
  void refine() {
    Groups inside;
    Numbers gradient(f_.A.entries());
    for (const Group& group : f_.r.groups()) {
      const Regularizer::Terms r = f_.r.of(group.first, 1);
      if (!newton_.is_inside(group, r)) continue;
      inside.push_back(group);
      const double rate = r.l2 + (r.l1 > 0 ? r.l1 / group.norm(f_.x) : 0);
      for (Index t = group.first; t < group.end; ++t) gradient[t] = f_.gradient[t] + rate * f_.x[t];
    }
    const std::optional<Numbers> step = newton_.divide(gradient, {});
    if (!step) return;
    const Numbers before = f_.x;
    f_.x.add(-1, *step);
    const bool stays = std::ranges::all_of(inside, [&](const Group& group) {
      const Regularizer::Terms r = f_.r.of(group.first, 1);
      return newton_.is_inside(group, r) && (r.l1 == 0 || group.norm(*step) < group.norm(before));
    });
    if (!stays) f_.x = before;
    f_.score(f_.x, f_.at);
    f_.differentiate(f_.A.all());
  }

  // Whether the system is regular even with the zeros that are just about to enter. If it is not,
  // the minimiser is not unique.
  bool is_regular() {
    constexpr double kNear = 0x1p-24;
    Groups ties;
    Numbers probe(f_.A.entries());  // It favours no direction.
    for (const Group& group : f_.r.groups()) {
      const Regularizer::Terms r = f_.r.of(group.first, 1);
      const bool is_tied = Regularizer::pull(group, r, f_.x, f_.gradient) > r.l1 * (1 - kNear);
      if (is_tied && group.is_single() && !newton_.is_inside(group, r)) ties.push_back(group);
    }
    for (Index t = 0; t < f_.A.entries(); ++t) {
      probe[t] = std::cos(static_cast<double>(t) * static_cast<double>(t)) * f_.A.norm(t);
    }
    const std::optional<Numbers> solved = newton_.divide(probe, ties);
    return solved && !hides_strengths(*solved);
  }

  // Writes the results kExact, kHeld and kMultipliers.
  void store(Index member) const {
    const Call& call = f_.call;
    const Table exact = call.of(kExact, member);
    const Table held = call.of(kHeld, member);
    for (Index k = 0; k < f_.A.outputs(); ++k) {
      exact.set(k, call.features(), 0);
      held.set(k, call.features(), 2);
    }
    Numbers x = f_.x;
    f_.centre_intercepts(x);
    for (const Group& group : f_.r.groups()) {
      const Regularizer::Terms r = f_.r.of(group.first, 1);
      const bool is_free = newton_.is_inside(group, r);
      for (Index t = group.first; t < group.end; ++t) {
        const auto [k, j] = place_in_table(f_, t);
        // Of two bounds that meet, the one that holds is the one that the gradient presses on.
        double side = x[t] >= r.upper ? 1 : (x[t] <= r.lower ? -1 : 0);
        if (r.lower == r.upper) side = -sign(f_.gradient[t]);
        if (!is_free && call.table(kFactors, member)(0, j) == kInfinity) side = 0;
        exact.set(k, j, x[t]);
        held.set(k, j, is_free ? 0 : 2 + side);
      }
    }
    call.of(kMultipliers, member).set(0, 0, 0);
  }

  // Solves for each right side. An unknown that the system does not use equals its right side.
  void solve_kkt(Index member) {
    const Call& call = f_.call;
    for (Index side = 0; side < call.sides(); ++side) {
      const Table given = call.table(kRightSides, member, 0, side);
      const Table found = call.of(kSolutions, member, side);
      Numbers right(f_.A.entries());
      for (Index t = 0; t < f_.A.entries(); ++t)
        right[t] = std::apply(given, place_in_table(f_, t));
      const std::optional<Numbers> solution = newton_.divide(right, {});
      for (Index k = 0; k < f_.A.outputs(); ++k)
        found.set(k, call.features(), given(k, call.features()));
      for (Index t = 0; t < f_.A.entries(); ++t) {
        const auto [k, j] = place_in_table(f_, t);
        found.set(k, j, solution ? (*solution)[t] : NAN);
      }
      call.of(kSolvedConstraints, member, side)
          .set(0, 0, call.table(kRightConstraints, member, 0, side)(0, 0));
    }
  }

 private:
  // As `KktSystem::hides_strengths`. `solved` is H⁻¹ times a probe of the columns' norms.
  bool hides_strengths(const Numbers& solved) {
    constexpr double kLargestError = 1e-3;
    const auto length = [&](const Numbers& v) {
      double squares = 0;
      for (Index t = 0; t < f_.A.entries(); ++t) squares += std::pow(v[t] * f_.A.norm(t), 2);
      return std::sqrt(squares);
    };
    const auto response = [&](const Numbers& point) {
      Numbers right(f_.A.entries());
      for (Index t = 0; t < f_.A.entries(); ++t) right[t] = f_.r.of(t, 1).l2 * point[t];
      const std::optional<Numbers> found = newton_.divide(right, {});
      return found ? length(*found) : 0;
    };
    const double condition = length(solved) / static_cast<double>(f_.call.rows());
    if (condition * condition * kEpsilon <= kLargestError) return false;
    return kEpsilon / 4 * f_.at.slope_norm * response(solved) > kLargestError * response(f_.x);
  }

  Objective& f_;
  ProjectedNewton newton_;
};

}  // namespace jaxerm::wide
