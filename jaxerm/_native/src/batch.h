// Dealing a batch's members to lanes and threads. No result depends on the number of threads.
#pragma once

#include <numeric>

#include "solver.h"

namespace jaxerm {

// Puts the most strongly regularised member first.
inline void sort_by_strength(const Call& call, std::span<Index> members) {
  std::vector<std::pair<double, Index>> keyed;
  for (const Index member : members) {
    double weakness = call.has(kRadius) ? call.of(kRadius, member)(0, 0) : 0;
    for (const Slot slot : {kL1, kL2}) {
      for (Index j = 0; j < call.length(slot, 1) && call.has(slot); ++j) {
        weakness -= call.of(slot, member)(0, j);
      }
    }
    keyed.emplace_back(std::isnan(weakness) ? 0 : weakness, member);
  }
  std::ranges::sort(keyed);
  std::ranges::transform(keyed, members.begin(), [](const auto& each) { return each.second; });
}

class Batch {
 public:
  // Does the work on one group, given what it shares with the one before.
  using Work = std::function<void(const Members&, Shared)>;

  explicit Batch(const Call& call) : call_(call), layout_(choose_layout()) {
    width_ = layout_ == Layout::kOneMember ? 1 : kLanes;
    const LossKind loss = call.settings().loss;
    Index run = layout_ == Layout::kSharedDesign ? call.sharing({kX}) : call.members();
    Index length = width_;
    const Index path = call.sharing({kX, kY, kWeights, kOffset, kLossParameter});
    if (layout_ != Layout::kOwnDesigns && path > width_ && loss < LossKind::kHinge &&
        !call.has(kStart)) {
      // A large X is divided by its rows instead of by the members, so its path can be one chain.
      shared_ = Shared::kRows;
      run = path;
      length = is_large() ? path : kShortChain * kLanes;
    } else if (loss == LossKind::kSquare && call.sharing({kX, kWeights}) > kShortChain * kLanes) {
      shared_ = Shared::kHessian;
      run = call.sharing({kX, kWeights});
      length = 4 * kShortChain * kLanes;
    }
    for (Index first = 0; first < call.members(); first += run) {
      const Index start = std::ssize(order_);
      for (Index member = first; member < first + run; ++member) {
        if (!call.has(kIsValid) || call.of(kIsValid, member)(0, 0) != 0) order_.push_back(member);
      }
      if (shared_ == Shared::kRows) sort_by_strength(call, std::span(order_).subspan(start));
      for (Index a = start; a < std::ssize(order_); a += length) {
        chains_.emplace_back(a, std::min(a + length, static_cast<Index>(order_.size())));
      }
    }
  }

  // Calls prepare(problem) on each thread, and then its result on each group of valid members.
  void run(const std::function<Work(Problem&)>& prepare) const {
    const Index chains = std::ssize(chains_);
    const Index threads = std::clamp(call_.members() * entries() / kEntriesPerThread, Index{1},
                                     call_.settings().threads);
    const Index affordable = std::max(call_.settings().memory / bytes(layout_), Index{1});
    const bool divides_rows = is_large() && chains < kChainsPerThread * threads;
    Team workers(divides_rows ? 1 : std::min({threads, chains, affordable}));
    std::atomic<Index> next = 0;
    workers.for_each(workers.size(), [&](Index) {
      Team team(is_large() ? threads / workers.size() : 1);
      Design design(call_, layout_, team, call_.features());
      Problem problem(design);
      const Work work = prepare(problem);
      for (Index k = next++; k < chains; k = next++) {
        const auto [first, end] = chains_[k];
        for (Index a = first; a < end; a += width_) {
          const Members members = group_at(a, first, end);
          design.load(members);
          work(members, a > first ? shared_ : Shared::kNothing);
        }
      }
    });
  }

 private:
  static constexpr Index kShortChain = 4;
  static constexpr Index kLongestStretch = 32;
  static constexpr Index kChainsPerThread = 4;
  static constexpr Index kLargeDesign = Index{1} << 17;
  // Less work than this does not repay starting a thread.
  static constexpr Index kEntriesPerThread = Index{1} << 15;
  // Designs with more entries each would not stay in the cache side by side.
  static constexpr Index kLargestOwnDesign = Index{1} << 14;
  static constexpr Index kMostOwnUnknowns = 264;

  [[nodiscard]] Index unknowns() const { return (call_.features() + 1) * call_.settings().outputs; }
  [[nodiscard]] Index entries() const {
    return std::min(call_.rows() * (unknowns() + 16), kLargeDesign * 1024);
  }
  [[nodiscard]] bool is_large() const { return entries() >= kLargeDesign; }

  // Estimates the working memory of one thread.
  [[nodiscard]] Index bytes(Layout layout) const {
    const bool is_smooth = call_.settings().loss < LossKind::kHinge;
    const bool has_own_rows = call_.sharing({kY, kWeights, kOffset, kLossParameter}) < kLanes;
    const Index vectors = (is_smooth ? 3 + (has_own_rows ? 4 : 0) : 24) * call_.settings().outputs;
    const Index side = std::min(unknowns(), kMostOwnUnknowns);
    const Index rows =
        layout == Layout::kOneMember ? ceil_divide(call_.rows(), kLanes) : call_.rows();
    const Index own = layout == Layout::kOwnDesigns ? call_.features() * 3 / 2 + 2 : 0;
    return static_cast<Index>(sizeof(Lanes)) * (rows * (vectors + own) + 4 * side * side);
  }

  // Whether members with different weights must be solved one by one. Where a feature has no
  // penalty there may be many minimisers. The lanes of a group pool their Hessians and share their
  // decisions, so the rows that a member gives no weight would decide which one it gets.
  [[nodiscard]] bool must_be_apart() const {
    if (call_.sharing({kX}) == call_.sharing({kX, kWeights})) return false;
    if (call_.settings().loss >= LossKind::kHinge) return false;
    for (Index member = 0; member < call_.members(); ++member) {
      const Table l1 = call_.table(kL1, member);
      const Table l2 = call_.table(kL2, member);
      const Table factors = call_.table(kFactors, member, 1);
      for (Index j = 0; j < call_.features(); ++j) {
        if ((l1(0, j) + l2(0, j)) * factors(0, j) == 0) return true;
      }
    }
    return false;
  }

  [[nodiscard]] Layout choose_layout() const {
    const auto serves = [&](Layout layout, Index members) {
      return 8 * members > 3 * kLanes && members > 1 && bytes(layout) <= call_.settings().memory;
    };
    if (must_be_apart()) return Layout::kOneMember;
    if (serves(Layout::kSharedDesign, call_.sharing({kX}))) return Layout::kSharedDesign;
    const bool is_small =
        call_.rows() * call_.features() <= kLargestOwnDesign && unknowns() <= kMostOwnUnknowns;
    return is_small && serves(Layout::kOwnDesigns, call_.members()) ? Layout::kOwnDesigns
                                                                    : Layout::kOneMember;
  }

  // On a long path each lane walks a stretch of its own, since short steps are predicted best. With
  // ℓ1 terms, neighbours stay together and share their support. Spare lanes repeat a member.
  [[nodiscard]] Members group_at(Index place, Index first, Index end) const {
    const Index groups = ceil_divide(end - first, width_);
    const bool selects = call_.has(kL1) || call_.settings().ball == Ball::kL1;
    const Index span = width_ * std::clamp(groups / 2, Index{1}, selects ? 1 : kLongestStretch);
    const Index start = place - (place - first) % span;
    const Index stretch = ceil_divide(std::min(span, end - start), width_);
    Members members{};
    for (Index lane = 0; lane < kLanes; ++lane) {
      const Index own = start + lane % width_ * stretch + (place - start) / width_;
      members[lane] = order_[std::min(own, end - 1)];
    }
    return members;
  }

  const Call& call_;
  Layout layout_;
  Shared shared_ = Shared::kNothing;  // By the groups of a chain, which are solved in turn.
  Index width_;  // The members in a group, which is solved in one set of lanes.
  std::vector<Index> order_;
  std::vector<std::pair<Index, Index>> chains_;  // Ranges of `order_`.
};

}  // namespace jaxerm
