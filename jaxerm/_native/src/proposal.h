// What solvers are asked for, and what they give.
#pragma once

#include "certificate.h"

namespace jaxerm {

// Half of tol leaves room for rounding θ. Whoever asks for a fine tol, as float64 does by
// default, looks for the digits of θ and for the kinks, which show only at a still smaller gap.
constexpr double kFineTol = 2e-8;
constexpr double kFineAim = 1e-4;

struct Stop {
  Lanes tol;
  Lanes aim;  // The finer tol for which a solver strives.
  Lanes max_steps;
  Lanes negligible;  // An objective that counts as zero.
  bool is_coarse;    // Whether single precision can serve so large a tol.
};

// A solver's answer so far. A later attempt improves it in the lanes that are still open.
struct Proposal {
  Vector x;
  Goal goal{};
  LowerBound bound{};
  Lanes steps{};
  Vector slopes{};  // The rows' dual variables, if a loss with kinks is to be refined.
  std::optional<Evaluation> at{};  // The evaluation at x, if the problem's inputs are still there.

  [[nodiscard]] Mask is_open(const Stop& stop) const {
    return ~goal.is_met(bound) & (goal.objective > stop.negligible) & (steps < stop.max_steps) &
           is_finite(goal.objective);
  }
};

}  // namespace jaxerm
