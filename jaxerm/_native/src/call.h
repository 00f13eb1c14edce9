// The arrays of one call, with every size checked, so that no index of the kernels leaves them.
#pragma once

#include <algorithm>
#include <atomic>
#include <span>

#include "lanes.h"

namespace jaxerm {

struct BadArguments {};
// Thrown when the caller asks the kernels to stop.
struct Interrupted {};

// The member of each lane.
using Members = std::array<Index, kLanes>;

inline Members in_all_lanes(Index member) {
  Members members;
  members.fill(member);
  return members;
}

// One member's part of an array.
struct Table {
  char* data = nullptr;
  bool is_double = false;
  Index row_stride = 0, column_stride = 0;
  double otherwise = 0;  // The value of every entry, if there are no data.

  [[nodiscard]] double operator()(Index i, Index j) const {
    if (data == nullptr) return otherwise;
    return is_double ? entries<double>()[place(i, j)] : entries<float>()[place(i, j)];
  }
  // Returns kLanes entries of a row, from column j on.
  [[nodiscard]] Lanes consecutive(Index i, Index j) const {
    if (column_stride == 0) return broadcast((*this)(i, j));
    return is_double ? load(entries<double>() + place(i, j)) : load(entries<float>() + place(i, j));
  }
  // Returns entry j of a row of integers, which must be at least 0 and less than `limit`.
  [[nodiscard]] Index integer(Index j, Index limit) const {
    const Index value =
        is_double ? entries<Index>()[place(0, j)] : entries<std::int32_t>()[place(0, j)];
    if (value < 0 || value >= limit) throw BadArguments();
    return value;
  }
  void set(Index i, Index j, double value) const {
    if (is_double) {
      entries<double>()[place(i, j)] = value;
    } else {
      entries<float>()[place(i, j)] = static_cast<float>(value);
    }
  }
  template <class Entry>
  [[nodiscard]] Entry* entries() const {
    return static_cast<Entry*>(static_cast<void*>(data));
  }
  [[nodiscard]] Index place(Index i, Index j) const { return i * row_stride + j * column_stride; }
};

// The parts of an array that a group of members have.
struct Tables {
  std::array<Table, kLanes> each;

  [[nodiscard]] Lanes operator()(Index i, Index j) const {
    return by_lane([&](Index lane) { return each[lane](i, j); });
  }
  // Reads the first entries of row i.
  void read(Index i, Span entries) const {
    Index j = 0;
    for (; j + kLanes <= std::ssize(entries); j += kLanes) {
      Square square;
#pragma GCC unroll 8
      for (Index lane = 0; lane < kLanes; ++lane) square[lane] = each[lane].consecutive(i, j);
      std::ranges::copy(transposed(square), &entries[j]);
    }
    for (; j < std::ssize(entries); ++j) entries[j] = (*this)(i, j);
  }
  void set(Index i, Index j, Lanes values) const {
    for (Index lane = kLanes; lane-- > 0;) each[lane].set(i, j, values[lane]);
  }
  [[nodiscard]] bool are_same() const {
    return std::ranges::all_of(each,
                               [&](const Table& table) { return table.data == each[0].data; });
  }
};

class Call {
 public:
  Call(const Arrays& arrays, const Settings& settings, const std::atomic<Index>& interrupted)
      : arrays_(arrays), settings_(settings), interrupted_(interrupted) {
    axes_ = arrays[kX].rank - 2;
    require(0 <= axes_ && axes_ <= kMostAxes - 2);
    for (const Array& array : arrays) require(array.rank == axes_ + 2);
    require(Input::kNarrow <= settings.input && settings.input <= Input::kSparseColumns);
    const bool is_narrow = settings.input == Input::kNarrow;
    require(within(rows(), is_narrow ? kMostEntries : kLongestSide));
    require(within(features(), is_narrow ? kMostFeatures : kLongestSide));
    if (!is_narrow) {
      require(!has(kEntries) || !has(kX) || epsilon(kEntries) == epsilon(kX));
      require(!has(kGroups) || (!has(kLower) && !has(kUpper)));
      const bool is_plain = settings.loss < LossKind::kHinge && settings.ball == Ball::kNone;
      require((!has(kExact) && !has(kSolutions)) || (is_plain && has(kStart)));
    }
    require(within(settings.outputs, kMostOutputs) && within(settings.threads, kMostThreads));
    require(LossKind::kSquare <= settings.loss && settings.loss <= LossKind::kEpsilonInsensitive);
    require(Ball::kNone <= settings.ball && settings.ball <= Ball::kL2);
    require(settings.has_intercept == 0 || settings.has_intercept == 1);
    if (settings.loss >= LossKind::kHinge) {
      require(settings.outputs == 1 && !has(kLower) && !has(kUpper) && !has(kGroups));
    }
    batch_ = sides_shape_ = arrays[has(kSolutions) ? kSolutions : kSummary].shape;
    check_shapes();
    for (Index axis = 0; axis < axes_; ++axis) {
      require(0 <= batch_[axis] &&
              batch_[axis] <= kMostEntries / std::max(members_ * sides_, Index{1}));
      bool varies = !has(kSolutions);
      for (Index slot = 0; slot < kRightSides; ++slot)
        varies |= this->varies(static_cast<Slot>(slot), axis);
      (varies ? sides_shape_ : batch_)[axis] = 1;
      members_ *= batch_[axis];
      sides_ *= sides_shape_[axis];
    }
  }

  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] Index members() const { return members_; }
  // Where only the right side varies along a batch axis, each member has many of them.
  [[nodiscard]] Index sides() const { return sides_; }
  [[nodiscard]] Index rows() const { return length(kX, 0); }
  [[nodiscard]] Index features() const { return settings_.features; }
  [[nodiscard]] bool is_sparse() const { return settings_.input >= Input::kSparseRows; }
  [[nodiscard]] Index length(Slot slot, Index axis) const {
    return arrays_[slot].shape[axes_ + axis];
  }
  [[nodiscard]] bool has(Slot slot) const { return length(slot, 0) * length(slot, 1) != 0; }
  // The spacing of an array's floats at 1.
  [[nodiscard]] double epsilon(Slot slot) const {
    return arrays_[slot].is_double != 0 ? kEpsilon : std::numeric_limits<float>::epsilon();
  }

  [[nodiscard]] Table of(Slot slot, Index member, Index side = 0) const {
    const Array& array = arrays_[slot];
    Index stride = length(slot, 0) * length(slot, 1) * (array.is_double != 0 ? 8 : 4);
    char* data = static_cast<char*>(array.data);
    for (Index axis = axes_; axis-- > 0; member /= batch_[axis], side /= sides_shape_[axis]) {
      data += varies(slot, axis) ? (member % batch_[axis] + side % sides_shape_[axis]) * stride : 0;
      stride *= array.shape[axis];
    }
    return {data, array.is_double != 0, length(slot, 0) > 1 ? length(slot, 1) : 0,
            length(slot, 1) > 1 ? 1 : 0};
  }

  // In these two, an absent array reads as `otherwise`.
  [[nodiscard]] Table table(Slot slot, Index member, double otherwise = 0, Index side = 0) const {
    return has(slot) ? of(slot, member, side) : Table{.otherwise = otherwise};
  }
  [[nodiscard]] Tables of(Slot slot, const Members& members, double otherwise = 0,
                          Index side = 0) const {
    Tables tables{};
    for (Index lane = 0; lane < kLanes; ++lane) {
      tables.each[lane] = table(slot, members[lane], otherwise, side);
    }
    return tables;
  }

  // Returns how many consecutive members share all of these arrays.
  [[nodiscard]] Index sharing(std::initializer_list<Slot> slots) const {
    Index count = 1;
    for (Index axis = axes_; axis-- > 0; count *= batch_[axis]) {
      if (std::ranges::any_of(slots, [&](Slot slot) { return varies(slot, axis); })) break;
    }
    return count;
  }

  void stop_if_interrupted() const {
    if (interrupted_ != 0) throw Interrupted();
  }

  static void require(bool holds) {
    if (!holds) throw BadArguments();
  }

 private:
  // These keep every product of sizes far from overflowing.
  static constexpr Index kMostEntries = Index{1} << 36;
  static constexpr Index kMostFeatures = 4096;
  static constexpr Index kLongestSide = std::numeric_limits<std::int32_t>::max() - 1;
  static constexpr Index kMostOutputs = 1024;
  static constexpr Index kMostThreads = 1024;

  static bool within(Index value, Index most) { return 1 <= value && value <= most; }

  [[nodiscard]] bool varies(Slot slot, Index axis) const {
    return has(slot) && arrays_[slot].shape[axis] != 1;
  }

  [[nodiscard]] std::array<Index, 2> own_shape(Slot slot) const {
    const Index kinked = settings_.loss >= LossKind::kHinge ? rows() : 0;
    const auto among = [&](std::initializer_list<Slot> slots) {
      return std::ranges::count(slots, slot) > 0;
    };
    if (slot == kX) return {rows(), length(kX, 1)};
    if (kPlaces <= slot && slot <= kStarts) return {1, length(slot, 1)};
    if (among({kY, kOffset, kWeights})) return {slot == kWeights ? 1 : settings_.outputs, rows()};
    if (kL1 <= slot && slot <= kGroups) return {1, features()};
    if (among({kStart, kRightSides, kCoefficients, kExact, kHeld, kSolutions})) {
      return {settings_.outputs, features() + 1};
    }
    if (among({kGivenMultipliers, kRightConstraints, kMultipliers, kSolvedConstraints}))
      return {1, 1 + kinked};
    if (among({kGivenPieces, kPieces})) return {1, kinked};
    return {1, slot == kSummary ? 4 : 1};
  }

  void check_shapes() const {
    for (Index index = 0; index < kSlots; ++index) {
      const auto slot = static_cast<Slot>(index);
      for (Index axis = 0; axis < axes_ + 2 && has(slot); ++axis) {
        const Index given = arrays_[slot].shape[axis];
        const Index wanted = axis < axes_ ? batch_[axis] : own_shape(slot)[axis - axes_];
        require(given == wanted || (given == 1 && slot < kCoefficients));
      }
    }
    const auto count = [&](Slot slot) { return has(slot) ? length(slot, 1) : 0; };
    const Index lines = settings_.input == Input::kSparseRows ? rows() : features();
    require(is_sparse() ? length(kX, 1) == count(kPlaces) && count(kEntries) == count(kIndices) &&
                              count(kStarts) == lines + 1
                        : length(kX, 1) == features());
    const bool is_kinked = settings_.loss >= LossKind::kHinge;
    require(has(kSolutions) ? has(kSolvedConstraints) : has(kCoefficients) && has(kSummary));
    require(!has(kExact) ||
            (has(kHeld) && has(kMultipliers) && has(kIsKnown) && has(kPieces) == is_kinked));
  }

  const Arrays& arrays_;
  const Settings& settings_;
  const std::atomic<Index>& interrupted_;
  Index axes_;
  std::array<Index, kMostAxes> batch_{}, sides_shape_{};  // One of them is 1 on each axis.
  Index members_ = 1, sides_ = 1;
};

}  // namespace jaxerm
