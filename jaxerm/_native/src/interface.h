// What the kernels are given and what they return. jaxerm/_native/interface.py mirrors these types.
//
// Each member of a batch minimises
//
//     Σ wᵢ loss(yᵢ, xᵢ·θ + b + offsetᵢ) / Σ wᵢ + Σ factorⱼ (l1ⱼ|θⱼ| + l2ⱼθⱼ²/2)
//
// within bounds or a ball. With groups, the Euclidean norm of each takes the place of |θⱼ|.
#pragma once

#include <array>
#include <cstdint>

namespace jaxerm {

using Index = std::int64_t;

// Changes whenever a type here does, so that a stale build is not loaded.
constexpr Index kInterfaceVersion = 4;
constexpr Index kMostAxes = 16;

// A contiguous array of floats, or for groups and a sparse X's indices, of integers. Its entries
// have 8 bytes if `is_double`, and otherwise 4. It has the batch's axes first, and then two of its
// own. An axis of length one is shared, and an input that is absent has no entries.
struct Array {
  void* data;
  Index is_double;
  Index rank;
  std::array<Index, kMostAxes> shape;
};

// The arrays of a call, with their own axes, for n rows, d features and K outputs.
enum Slot : Index {
  kX,       // (n, d), or (n, m) for the m columns of a sparse X that are stored in full.
  kPlaces,  // (1, m): which features those are.
  // The other nonzeros of a sparse X, compressed by rows or by columns. None is given twice.
  kEntries,        // (1, nonzeros)
  kIndices,        // (1, nonzeros)
  kStarts,         // (1, n + 1) or (1, d + 1)
  kY,              // (K, n), or the softmax's labels (1, n)
  kWeights,        // (1, n)
  kOffset,         // (K, n)
  kLossParameter,  // (1, 1)
  kL1,             // (1, d), as are the next five
  kL2,
  kFactors,  // Infinity holds a feature at zero.
  kLower,
  kUpper,
  kGroups,  // Each feature's group, an integer from 0 to d - 1.
  kRadius,  // (1, 1), as are the next three
  kTol,
  kMaxSteps,
  kIsValid,  // Zero for a member whose numbers, but for X, are out of range.
  kStart,    // (K, d + 1): θ and then the intercept. A NaN leaves the choice to the solver.
  // For a KKT system, kStart is the result kExact, and these two are kMultipliers and kPieces.
  kGivenMultipliers,
  kGivenPieces,
  kRightSides,        // As kStart.
  kRightConstraints,  // As kMultipliers.

  kCoefficients,  // As kStart. They are rounded to its dtype, and certified as rounded.
  kSummary,       // (1, 4): the objective, the gap, the steps and the status.
  // The next five are for a derivative, and may be absent together.
  kExact,        // As kStart: the minimiser, in float64.
  kHeld,         // As kStart: 0 if free, and else 1, 2 or 3 at the lower bound, zero or the upper.
  kMultipliers,  // (1, 1 + m): the ball's or 0, and the rows'. m is n with kinks, and else 0.
  kPieces,       // (1, m): 2k for a row on line k of the loss, and 2k + 1 on the kink after it.
  kIsKnown,      // (1, 1): whether the minimiser's derivative can be trusted.
  // These two take the place of all other results. They solve the KKT system.
  kSolutions,
  kSolvedConstraints,
  kSlots,
};

using Arrays = std::array<Array, kSlots>;

enum class LossKind : Index {
  kSquare,
  kHuber,
  kQuadratic,
  kSquaredHinge,
  kModifiedHuber,
  kSmoothedHinge,
  kLogistic,
  kExponential,
  kPoisson,
  kGamma,
  kTweedie,
  kBinomial,
  kNegativeBinomial,
  kSoftmax,
  kHinge,
  kAbsolute,
  kPinball,
  kEpsilonInsensitive,
};

enum class Ball : Index { kNone, kL1, kL2 };

// What X is, and so which solvers take it. Those in wide/ take all but the first kind.
enum class Input : Index { kNarrow, kWide, kSparseRows, kSparseColumns };

struct Settings {
  LossKind loss;
  Ball ball;
  Input input;
  Index features;
  Index outputs;
  Index has_intercept;
  Index threads;  // The most to use.
  Index memory;   // The working budget, in bytes.
};

// The values of jaxerm.Status.
enum class Status : Index { kConverged, kMaxSteps, kStalled, kNoMinimizer, kInvalidInput };

enum class Error : Index { kNone, kBadArguments, kOutOfMemory, kInternal };

}  // namespace jaxerm
