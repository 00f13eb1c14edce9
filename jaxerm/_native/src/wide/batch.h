// Solving a batch of wide or sparse problems, one member at a time.
//
// Members that share their rows form a chain, in which each starts from the one before. Threads
// divide the chains if there are many, and otherwise the products of each member.
#pragma once

#include "../operations.h"
#include "derivative.h"
#include "solver.h"

namespace jaxerm::wide {

inline void solve_member(Solver& solver, Index member) {
  constexpr double kClosest = 0x1p-44;
  constexpr double kCloseEnough = 0x1p-32;
  constexpr double kMostCloseSteps = 1000;
  Objective& f = solver.objective();
  const Call& call = f.call;
  const double tol = call.table(kTol, member)(0, 0);
  const bool is_exact = call.has(kExact);
  const double max_steps = is_exact ? kMostCloseSteps : call.table(kMaxSteps, member)(0, 0);
  const Standing standing = solver.solve(is_exact ? kClosest : tol, max_steps);
  const Answer answer = Rounding(f, standing, tol).conclude();
  Status status = solver.steps() >= max_steps ? Status::kMaxSteps : Status::kStalled;
  if (any(answer.verdict.converged)) status = Status::kConverged;
  if (any(f.loss.rows().lacks_a_class)) status = Status::kNoMinimizer;

  const Table coefficients = call.of(kCoefficients, member);
  const Index count = f.A.outputs() * (call.features() + 1);
  std::memset(coefficients.data, 0, count * (coefficients.is_double ? 8 : 4));
  for (Index t = 0; t < f.A.entries(); ++t) {
    if (answer.coefficients[t] == 0) continue;
    const auto [k, j] = place_in_table(f, t);
    coefficients.set(k, j, answer.coefficients[t]);
  }
  for (Index k = 0; const double value : {answer.verdict.objective[0], answer.verdict.gap[0],
                                          solver.steps(), static_cast<double>(status)}) {
    call.of(kSummary, member).set(0, k++, value);
  }
  if (!is_exact) return;
  Support support(f);
  const bool is_close = standing.gap <= kCloseEnough * f.scale_of(standing.objective);
  if (is_close) support.refine();
  support.store(member);
  call.of(kIsKnown, member).set(0, 0, is_close && support.is_regular() ? 1 : 0);
}

inline void solve_chain(Problem& rows, const Columns& A, std::span<const Index> chain) {
  const Call& call = rows.design().call();
  Solver solver(rows, A, chain.front());
  for (const Index member : chain) {
    if (!A.is_finite()) {
      jaxerm::Group::store_invalid(call, member);
      continue;
    }
    solver.load(member, member != chain.front());
    if (!call.has(kSolutions)) {
      solve_member(solver, member);
      continue;
    }
    solver.objective().differentiate(A.all());
    Support(solver.objective()).solve_kkt(member);
  }
}

inline void run(const Call& call) {
  if (call.members() * call.sides() == 0) return;
  constexpr Index kChainsPerThread = 4;
  constexpr Index kLeastEntries = Index{1} << 15;  // Fewer do not repay starting a thread.
  constexpr Index kLargeDesign = Index{1} << 20;
  const auto design = {kX, kEntries, kIndices, kStarts, kPlaces, kGroups};
  const Index length =
      call.has(kStart)
          ? 1
          : std::min(call.sharing(design), call.sharing({kY, kWeights, kOffset, kLossParameter}));
  std::vector<std::vector<Index>> chains;
  for (Index first = 0; first < call.members(); first += length) {
    std::vector<Index> chain;
    for (Index member = first; member < first + length; ++member) {
      const bool is_valid = call.table(kIsValid, member, 1)(0, 0) != 0;
      if (is_valid) chain.push_back(member);
      if (!is_valid) jaxerm::Group::store_invalid(call, member);
    }
    sort_by_strength(call, chain);
    if (!chain.empty()) chains.push_back(std::move(chain));
  }
  if (chains.empty()) return;

  const Index stored = call.rows() * call.length(kX, 1) + call.length(kEntries, 1);
  const Index threads = stored < kLeastEntries && chains.size() == 1 ? 1 : call.settings().threads;
  const bool with_rows = call.settings().loss >= LossKind::kHinge && !call.has(kL1) &&
                         call.settings().ball == Ball::kNone;
  std::optional<Columns> shared;
  if (call.sharing(design) == call.members()) {
    Team team(stored < kLeastEntries ? 1 : threads);
    shared.emplace(call, 0, team, with_rows);
  }
  const Index bytes =
      call.settings().outputs * 256 * (call.rows() + call.features()) + (shared ? 0 : 32 * stored);
  const bool divides_products =
      stored >= kLargeDesign && std::ssize(chains) < kChainsPerThread * threads;
  const Index affordable = std::max(call.settings().memory / bytes, Index{1});
  Team workers(divides_products ? 1 : std::min({threads, std::ssize(chains), affordable}));
  std::atomic<Index> next = 0;
  workers.for_each(workers.size(), [&](Index) {
    Team team(threads / workers.size());
    const Design unread(call, Layout::kOneMember, team, 1);
    Problem rows(unread);
    for (Index k = next++; k < std::ssize(chains); k = next++) {
      std::optional<Columns> own;
      solve_chain(rows, shared ? *shared : own.emplace(call, chains[k][0], team, with_rows),
                  chains[k]);
    }
  });
}

}  // namespace jaxerm::wide
