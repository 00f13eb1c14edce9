// What the kernels do with a call: solve, find exact solutions, or solve their KKT systems.
#pragma once

#include "batch.h"

namespace jaxerm {

// One group's part of a call's arrays.
class Group {
 public:
  Group(Problem& problem, const Members& members)
      : problem_(problem), design_(problem.design()), call_(design_.call()), members_(members) {}

  // Gives an invalid member its status, with NaN for each number and no known derivative.
  static void store_invalid(const Call& call, Index member) {
    for (Index index = kCoefficients; index < kSlots; ++index) {
      const auto slot = static_cast<Slot>(index);
      for (Index side = 0; side < call.sides() && call.has(slot); ++side) {
        const Table table = call.of(slot, member, side);
        for (Index t = 0; t < call.length(slot, 0) * call.length(slot, 1); ++t) {
          table.set(t / call.length(slot, 1), t % call.length(slot, 1), slot <= kSummary ? NAN : 0);
        }
      }
    }
    if (!call.has(kSummary)) return;
    call.of(kSummary, member).set(0, 2, 0);
    call.of(kSummary, member).set(0, 3, static_cast<double>(Status::kInvalidInput));
  }

  void solve(Solver& solver) const {
    const Lanes tol = of(kTol)(0, 0);
    const Lanes max_steps = of(kMaxSteps)(0, 0);
    const bool is_exact = call_.has(kExact);
    is_exact ? solver.solve_closely() : solver.solve(tol, max_steps);
    if (is_exact) refine(solver);
    const Conclusion end = solver.conclude(tol);
    const auto code = [](Status status) { return broadcast(static_cast<double>(status)); };
    Lanes status = solver.steps() >= max_steps ? code(Status::kMaxSteps) : code(Status::kStalled);
    status = end.converged ? code(Status::kConverged) : status;
    status = solver.is_unbounded() ? code(Status::kNoMinimizer) : status;
    write(end.coefficients, of(kCoefficients));
    const Tables summary = of(kSummary);
    for (Index k = 0; const Lanes value : {end.objective, end.gap, solver.steps(), status}) {
      summary.set(0, k++, value);
    }
    discard_invalid();
  }

  // The system is in the user's variables. An unknown that it does not use equals its right side.
  void solve_kkt() const {
    Penalty& r = problem_.penalty;
    problem_.load_rows(members_);
    r.load(design_, members_);
    if (r.ball != Ball::kNone) {
      r.set_multiplier(of(kGivenMultipliers)(0, 0));
      r.release_ball(r.multiplier == 0, design_);
    }
    Vector x = read(of(kStart));
    shift_intercepts(problem_, x, 1);
    problem_.evaluate(x, false);
    const Vector pieces = read_rows(of(kGivenPieces), 0);
    const KktSystem system(problem_, x, pieces);
    for (Index side = 0; side < call_.sides(); ++side) {
      const Tables constraints = call_.of(kRightConstraints, members_, 0.0, side);
      const Tables given = call_.of(kRightSides, members_, 0.0, side);
      const KktPoint right{read(given), constraints(0, 0), read_rows(constraints, 1)};
      KktPoint centred = right;
      centre_redundant(centred.x);
      for (Index t = 0; t < r.size() && design_.has_intercept(); ++t) {
        const Lanes level = centred.x[problem_.intercept_of(t / design_.columns())];
        centred.x[t] -= design_.centre()[t % design_.columns()] * level;
      }
      auto [solution, error] = system.solve(centred);
      const Lanes unknown = error <= KktSystem::kLargestError ? kZero : kZero + NAN;
      shift_intercepts(problem_, solution.x, -1);
      centre_redundant(solution.x);
      const auto or_given = [&](Mask is_used, Lanes found, Lanes given) {
        return is_used ? found + unknown : given;
      };
      for (Index t = 0; t < r.size(); ++t) {
        solution.x[t] = or_given(~system.is_held()[t] | r.is_free(t), solution.x[t], right.x[t]);
      }
      for (size_t i = 0; i < pieces.size(); ++i) {
        solution.rows[i] = or_given(is_on_kink(pieces[i]), solution.rows[i], right.rows[i]);
      }
      solution.ball = or_given(is_finite(r.radius), solution.ball, right.ball);
      write(solution, call_.of(kSolutions, members_, 0.0, side),
            call_.of(kSolvedConstraints, members_, 0.0, side));
      for (Index k = 0; k < problem_.outputs() && !design_.has_intercept(); ++k) {
        call_.of(kSolutions, members_, 0.0, side)
            .set(k, design_.features(), given(k, design_.features()));
      }
    }
    discard_invalid();
  }

 private:
  [[nodiscard]] Tables of(Slot slot) const { return call_.of(slot, members_); }

  void refine(Solver& solver) const {
    const Refinement exact = solver.refine();
    KktPoint point = exact.point();
    centre_redundant(point.x);
    const Penalty& r = problem_.penalty;
    const Masks is_held = r.is_held(point.x);
    Vector sides(r.size());
    for (Index t = 0; t < r.size(); ++t) {
      // Of two bounds that meet, the one that holds is the one that the gradient presses on.
      const Lanes at_bound = r.lower[t] == r.upper[t] ? -sign(exact.gradient()[t])
                                                      : indicator(point.x[t] >= r.upper[t]) -
                                                            indicator(point.x[t] <= r.lower[t]);
      const Mask is_barred =
          of(kFactors)(0, std::min(t % design_.columns(), design_.features() - 1)) == kInfinity;
      sides[t] = is_held[t] & ~r.is_free(t) ? 2 + (is_barred ? kZero : at_bound) : kZero;
    }
    write(sides, of(kHeld), 2);
    shift_intercepts(problem_, point.x, -1);
    centre_redundant(point.x);
    write(point, of(kExact), of(kMultipliers));
    write_rows(exact.pieces(), of(kPieces), 0);
    of(kIsKnown).set(0, 0, indicator(exact.is_known()));
  }

  // For the softmax, takes off what the classes have in common wherever that is free.
  void centre_redundant(Span x) const {
    for (Index j = 0; j < design_.columns(); ++j) {
      problem_.centre_classes(x, j, j + 1, problem_.penalty.is_free(j));
    }
  }

  void discard_invalid() const {
    const Mask is_valid = design_.is_finite();
    for (Index lane = 0; lane < kLanes; ++lane) {
      if (is_valid[lane] == 0) store_invalid(call_, members_[lane]);
    }
  }

  [[nodiscard]] Vector read(const Tables& array) const {
    Vector x(problem_.size());
    for (Index t = 0; t < problem_.size(); ++t)
      x[t] = array(t / design_.columns(), t % design_.columns());
    return x;
  }

  // `absent` stands for the intercept of a model that has none.
  void write(ConstSpan x, const Tables& array, double absent = 0) const {
    for (Index k = 0; k < problem_.outputs(); ++k) {
      for (Index j = 0; j <= design_.features(); ++j) {
        array.set(k, j, j < design_.columns() ? x[k * design_.columns() + j] : broadcast(absent));
      }
    }
  }

  void write(const KktPoint& point, const Tables& coefficients, const Tables& multipliers) const {
    write(point.x, coefficients);
    multipliers.set(0, 0, point.ball);
    write_rows(point.rows, multipliers, 1);
  }

  // These take a number for each row if the loss has kinks, from column `first` on.
  [[nodiscard]] Vector read_rows(const Tables& array, Index first) const {
    Vector values(problem_.loss().kinks().empty() ? 0 : design_.rows());
    for_rows(std::ssize(values), [&](Index i, Index lane, Index row) {
      values[i][lane] = array.each[lane](0, first + row);
    });
    return values;
  }
  void write_rows(ConstSpan values, const Tables& array, Index first) const {
    for_rows(std::ssize(values), [&](Index i, Index lane, Index row) {
      array.each[lane].set(0, first + row, values[i][lane]);
    });
  }
  template <class Visit>
  void for_rows(Index count, Visit visit) const {
    for (Index t = 0; t < count * kLanes; ++t) {
      const Index row = design_.layout() == Layout::kOneMember ? t : t / kLanes;
      if (row < call_.rows()) visit(t / kLanes, t % kLanes, row);
    }
  }

  Problem& problem_;
  const Design& design_;
  const Call& call_;
  const Members& members_;
};

inline void run(const Call& call) {
  if (call.members() * call.sides() == 0) return;
  for (Index member = 0; member < call.members() && call.has(kIsValid); ++member) {
    if (call.of(kIsValid, member)(0, 0) == 0) Group::store_invalid(call, member);
  }
  Batch(call).run([&](Problem& problem) -> Batch::Work {
    if (call.has(kSolutions)) {
      return [&problem](const Members& members, Shared) { Group(problem, members).solve_kkt(); };
    }
    return [&problem, solver = std::make_shared<Solver>(problem)](const Members& members,
                                                                  Shared shared) {
      solver->load(members, shared);
      Group(problem, members).solve(*solver);
    };
  });
}

}  // namespace jaxerm
