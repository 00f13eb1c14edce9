// The search for a costless direction that separates the classes, or the counts of zero.
//
// A solver runs along such a direction, so it is what remains of x once the margins that stayed
// small are pinned. Rows that the candidate harms are pinned in turn, as are bounds that it meets.
#pragma once

#include "null_space.h"
#include "rounding.h"

namespace jaxerm {

// Marks the open lanes in which the objective falls for ever. The problem's inputs are at x.
inline Mask is_separable(Problem& problem, ConstSpan x, Mask open) {
  constexpr double kSmallMargin = 2;
  constexpr double kLeastRise = 0.5;
  const Design& design = problem.design();
  const Penalty& r = problem.penalty;
  const bool is_softmax = problem.loss().is_softmax();
  const Span pinned = problem.row_numbers.span();
  problem.over_rows(0, [&](const Block& block) {
    problem.for_entries(block, [&](Index k, Index i, Lanes&) {
      const Lanes margin = problem.escape(k, i) * problem.inputs[problem.place(k, i)];
      pinned[problem.place(k, i)] =
          indicator((problem.weights(0, i) > 0) & (margin < kSmallMargin));
    });
  });
  Masks may_move(r.size());
  Vector metric(r.size());
  Vector point(x.begin(), x.end());
  for (Index t = 0; t < r.size(); ++t) {
    may_move[t] = r.costs_nothing(t) & ~r.is_fixed[t] & ~is_finite(r.upper[t] - r.lower[t]);
    metric[t] = design.norms()[t % design.columns()] * design.norms()[t % design.columns()];
    const Index last = r.size() - design.columns() + t % design.columns();
    if (is_softmax) point[t] -= r.is_free(t) ? x[last] : kZero;
  }

  Mask found = kNone;
  while (any(open)) {
    NullSpace unseen(problem, pinned, may_move, kZero);
    unseen.set_metric(metric);
    const Vector step = unseen.part_of(point);
    // Each row's change may be wrong by a share of its terms' sizes.
    Vector noise(pinned.size());
    over_sizes(problem, point, problem.tangents(), {}, 0,
               [&](Index k, Index i, Lanes& size, const Tangent&, Span) {
                 noise[problem.place(k, i)] = 0x1p-36 * size;
               });
    enum : Index { kRise, kHarm, kNewHarm, kCount };
    const Pass pass{.x = step, .outputs = problem.outputs(), .sums = kCount, .maxima = kCount};
    const Vector most = design.pass(pass, [&](const Block& block) {
      std::array<Lanes, kMostBlockRows> of_label{};
      problem.for_entries(block, [&](Index k, Index i, Lanes& score) {
        if (is_softmax) of_label[i - block.first] += problem.escape(k, i) > 0 ? score : kZero;
      });
      problem.for_entries(block, [&](Index k, Index i, Lanes& score) {
        const Index t = problem.place(k, i);
        const Lanes escape = problem.escape(k, i);
        const Lanes move = problem.signs(k, i) * score - of_label[i - block.first];
        const Lanes gain =
            problem.weights(0, i) > 0 ? (escape == 0 ? -abs(move) : escape * move) : kZero;
        const Lanes harm = indicator(gain < -noise[t]);
        block.sums[kRise] = max(gain - 16 * noise[t], block.sums[kRise]);
        block.sums[kHarm] = max(harm, block.sums[kHarm]);
        block.sums[kNewHarm] = max(harm - pinned[t], block.sums[kNewHarm]);
        pinned[t] = max(harm, pinned[t]);
      });
    });
    Mask is_blocked = kNone;
    const Lanes least = 0x1p-36 * design.score_norm(point);
    for (Index t = 0; t < r.size(); ++t) {
      const Mask blocks = may_move[t] & is_finite(step[t] > 0 ? r.upper[t] : r.lower[t]) &
                          (abs(step[t]) * sqrt(metric[t]) > least);
      may_move[t] &= ~blocks;
      is_blocked |= blocks;
    }
    open &= most[kRise] > kLeastRise;
    found |= open & ~is_blocked & (most[kHarm] == 0);
    open &= is_blocked | (most[kNewHarm] > 0);
  }
  return found;
}

}  // namespace jaxerm
