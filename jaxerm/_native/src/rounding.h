// Bounds on rounding errors, each at its worst.
#pragma once

#include "problem.h"

namespace jaxerm {

// Bounds the error of a sum over the rows, relative to the sum of its terms' sizes.
inline double relative_error(const Problem& problem) {
  return problem.design().sum_error() + kLossError +
         static_cast<double>(problem.size() + 16) * kEpsilon;
}

// Bounds the error of an input, relative to the sum of its terms' sizes. Centring, the shift and
// the profile's own use of the input round 16 times at most.
inline double input_units(const Problem& problem) {
  return static_cast<double>(problem.design().columns() + 16) * kEpsilon / 2;
}

// Bounds the Euclidean norm of the errors in the inputs at x, with no pass over X.
inline Lanes input_error(const Problem& problem, ConstSpan x) {
  return input_units(problem) * (problem.design().score_norm(x) + problem.shift_norm);
}

// Bounds the errors of a gradient by the Cauchy-Schwarz inequality, given the norm of w · s.
inline Vector gradient_errors(const Problem& problem, Lanes slope_norm) {
  const Design& design = problem.design();
  const Lanes error = relative_error(problem) * slope_norm;
  Vector errors(problem.size());
  for (Index first = 0; first < problem.size(); first += design.columns()) {
    add_multiple(error, design.norms(), Span(errors).subspan(first));
  }
  return errors;
}

// Makes a pass with |A|, and calls visit(output, row, size, tangent) with the sum of the sizes of
// each input's terms. What the visit leaves in `size` is multiplied by |A|ᵀ. Unlike the bounds
// above, those from this pass are not swamped by one huge entry.
template <class Visit>
Vector over_sizes(const Problem& problem, ConstSpan x, const Tangents& tangents, Span product,
                  Index sums, Visit visit) {
  Vector sizes(x.size());
  std::ranges::transform(x, sizes.begin(), [](Lanes a) { return abs(a); });
  const Pass pass{.x = sizes,
                  .gradient = product,
                  .outputs = problem.outputs(),
                  .sums = sums,
                  .absolute = true};
  return problem.design().pass(pass, [&](const Block& block) {
    problem.for_tangents(block, tangents, [&](Index k, Index i, Lanes& size, const Tangent& at) {
      size += abs(problem.shifts(k, i)) + problem.hidden_size;
      size = problem.weights(0, i) > 0 ? size : kZero;
      visit(k, i, size, at, block.sums);
    });
  });
}

}  // namespace jaxerm
