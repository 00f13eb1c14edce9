// The linearised optimality conditions on an active set: which entries of x are held, which rows
// lie on kinks, and whether a ball binds. Their matrix is the Hessian of the Lagrangian
//
//     Σ wᵢ φ(uᵢ) + r(x) + Σ mᵢ (uᵢ - atᵢ) + ν (‖θ‖ᵖ - radiusᵖ)/p,
//
// in which φ and r are the pieces in force, and the second sum is over the rows on kinks.
#pragma once

#include "factor.h"
#include "rounding.h"

namespace jaxerm {

struct KktPoint {
  Vector x;
  Lanes ball;   // ν
  Vector rows;  // m, if the loss has kinks.

  void add(Lanes factor, const KktPoint& other) {
    add_multiple(factor, other.x, x);
    add_multiple(factor, other.rows, rows);
    ball += factor * other.ball;
  }
};

// A row's piece is 2k if it lies on line k of the loss, and 2k + 1 on the kink after that line.
inline Mask is_on_kink(Lanes piece) { return (piece == 1) | (piece == 3); }

class KktSystem {
 public:
  // A solution with a larger relative error cannot be trusted.
  static constexpr double kLargestError = 1e-3;

  // The problem's inputs are at x, and its penalty has the multiplier of a ball that binds.
  KktSystem(Problem& problem, const Vector& x, ConstSpan pieces)
      : problem_(problem),
        design_(problem.design()),
        r_(problem.penalty),
        is_held_(r_.is_held(x)),
        normal_(r_.size()),
        terms_(r_.group_curvature(x)),
        is_kinked_(!pieces.empty()) {
    for (Index t = 0; t < r_.size(); ++t) {
      normal_[t] = is_held_[t] ? kZero : r_.in_ball[t] * (r_.ball == Ball::kL1 ? sign(x[t]) : x[t]);
    }
    choose_units(x);
    if (is_kinked_) {
      weigh_kinks(x, pieces);
    } else {
      const ConstSpan each =
          problem.of_tangents([](Lanes w, Lanes, const Tangent& at) { return w * at.curvature; });
      curvatures_.assign(each.begin(), each.end());
    }
    factorize();
  }

  [[nodiscard]] const Masks& is_held() const { return is_held_; }
  // Marks the lanes whose matrix is far enough from singular for rounding to leave a solution.
  [[nodiscard]] Mask is_regular() const { return is_regular_; }

  // Returns the length of a change in x, relative to the sizes of the entries.
  [[nodiscard]] Lanes length(ConstSpan change) const {
    Lanes squares = kZero;
    for (Index t = 0; t < r_.size(); ++t)
      squares += (change[t] / units_[t]) * (change[t] / units_[t]);
    return sqrt(squares);
  }

  // Marks the lanes in which a right side that favours no direction is solved for accurately, with
  // the rows held on their kinks.
  [[nodiscard]] Mask passes_probe() const {
    KktPoint right{Vector(r_.size()), kZero, Vector(is_kinked_ ? design_.rows() : 0)};
    for (Index t = 0; t < r_.size(); ++t)
      right.x[t] = std::cos(static_cast<double>(t * t)) / units_[t];
    const auto [solution, error] = solve(right);
    if (!is_kinked_) return error <= kLargestError / 100;
    const auto strain = [&](const KktPoint& point) {
      const Vector moves = times(point).rows;
      return problem_.over_rows(1, [&](const Block& block) {
        problem_.for_entries(block, [&](Index, Index i, Lanes&) {
          block.sums[0] += curvatures_[i] > 0 ? abs(moves[i]) : kZero;
        });
      })[0];
    };
    Lanes rounding = kZero;
    for (Index t = 0; t < r_.size(); ++t) rounding += 0x1p-36 * scale(t) * abs(solution.x[t]);
    return (error <= kLargestError / 10) &
           (strain(solution) <= kLargestError * strain(approximate(right)) + rounding);
  }

  // Marks the lanes in which rounding spoils the derivative in an ℓ2 strength, -H⁻¹Λx. Along a
  // direction that only a weak ridge sees, H⁻¹ amplifies the gradient's error once in x, and again
  // in that derivative. `slope` is the root mean square of the loss's slopes.
  [[nodiscard]] Mask hides_strengths(ConstSpan x, Lanes slope) const {
    const auto response = [&](ConstSpan point) {
      Vector right(r_.size());
      for (Index t = 0; t < r_.size(); ++t) right[t] = is_held_[t] ? kZero : r_.l2[t] * point[t];
      return length(approximate({right, kZero, {}}).x);
    };
    const Mask is_weak = condition_ * condition_ * kEpsilon > kLargestError;
    if (!any(is_weak)) return kNone;
    Vector noise(r_.size());
    for (Index t = 0; t < r_.size(); ++t)
      noise[t] = kEpsilon / 4 * slope * scale(t) * std::cos(static_cast<double>(t * t));
    return is_weak & (response(approximate({noise, kZero, {}}).x) > kLargestError * response(x));
  }

  // Solves by iterative refinement, and also estimates the relative error. Unknowns that the
  // active set does not use come out as zero.
  [[nodiscard]] std::pair<KktPoint, Lanes> solve(const KktPoint& right) const {
    KktPoint solution = approximate(right);
    Lanes size = length(solution.x);  // At a vertex it tends to zero, so the largest counts.
    Lanes change = kInfinite;
    Lanes left = kInfinite;
    Mask open = size > 0;
    for (Index round = 0; round < kMostRounds && (round == 0 || any(open)); ++round) {
      KktPoint residual = right;
      residual.add(-kOne, times(solution));
      const KktPoint step = approximate(residual);
      solution.add(indicator(open | (size == 0)), step);
      const Lanes last = std::exchange(change, open ? length(step.x) : change);
      size = max(size, length(solution.x));
      // If the corrections shrink slowly, those still to come add up to many times the last.
      left = open ? change / clip(abs(1 - change / last), kZero + 0x1p-20, kOne) : left;
      open &= (change > kSettled * size) & (round < kLeastRounds ? kAll : change < 0.99 * last);
    }
    return {solution, size == 0 ? kZero : left / size};
  }

 private:
  static constexpr Index kLeastRounds = 3;
  static constexpr Index kMostRounds = 100;
  static constexpr double kSettled = 0x1p-42;
  static constexpr double kLeastPivot = 0x1p-47;
  static constexpr double kLargestCondition = 1e-4 / kEpsilon;

  // A column's norm would let one huge entry, in a row that plays no part, set the scale.
  [[nodiscard]] Lanes scale(Index t) const { return sizes_[t % design_.columns()]; }

  // Gives each entry a size: its own, or else one that moves the scores as the others do.
  void choose_units(ConstSpan x) {
    Lanes logs = kZero;
    Lanes count = kZero;
    for (Index t = 0; t < r_.size(); ++t) {
      const Lanes term = abs(x[t]) * scale(t);
      logs += term > 1e-100 ? log(term) : kZero;
      count += indicator(term > 1e-100);
    }
    const Lanes usual = exp(ratio(logs, count)).value;
    for (Index t = 0; t < r_.size(); ++t) {
      units_.push_back(max(abs(x[t]), usual / scale(t)));
    }
  }

  // Stiff quadratic penalties stand in for the rows' equalities. That needs no independence among
  // those rows, so duplicates on a kink do no harm.
  void weigh_kinks(ConstSpan x, ConstSpan pieces) {
    Lanes energy = kZero;
    Lanes squares = kZero;
    Lanes ridge = kZero;
    for (Index t = 0; t < r_.size(); ++t) {
      ridge = max(is_held_[t] ? kZero : r_.l2[t] / (scale(t) * scale(t)), ridge);
      energy += r_.l2[t] * x[t] * x[t];
      squares += r_.l2[t] > 0 ? (scale(t) * x[t]) * (scale(t) * x[t]) : kZero;
    }
    curvatures_.resize(design_.rows());
    const Vector sums = problem_.over_rows(2, [&](const Block& block) {
      problem_.for_entries(block, [&](Index, Index i, Lanes&) {
        block.sums[0] += curvatures_[i] = indicator(is_on_kink(pieces[i]));
        block.sums[1] += curvatures_[i] * problem_.shifts(0, i) * problem_.shifts(0, i);
      });
    });
    // Where terms cancel in these rows' scores, a weak penalty would hold them too slowly.
    const Lanes cancelling = sqrt(clip(ratio(squares * sums[0], sums[1]), kOne, kZero + 1e6));
    const Lanes stiffness =
        (energy > 0 ? energy / squares : (ridge > 0 ? ridge : kOne)) * cancelling * 0x1p26;
    const Vector sizes = design_.row_sizes();  // A huge row would swamp the ridge in the factor.
    for (Index i = 0; i < design_.rows(); ++i)
      curvatures_[i] *= ratio(stiffness, sums[0] * sizes[i] * sizes[i]);
  }

  void factorize() {
    Hessian H(problem_, problem_.outputs());
    H.form(curvatures_);
    Vector diagonal(r_.size());
    Lanes give = kZero;
    for (Index t = 0; t < r_.size(); ++t) {
      diagonal[t] = is_held_[t] ? kInfinite : r_.l2[t];
      give += normal_[t] * ratio(normal_[t], H(t, t) + r_.l2[t]);
    }
    // The ball alone may decide a direction, so its normal's square is added on both sides.
    ball_stiffness_ = give > 0 ? 1 / give : kOne;
    std::vector<Vector> terms = terms_;
    if (any(is_finite(r_.radius)))
      add_multiple(sqrt(ball_stiffness_), normal_, terms.emplace_back(r_.size()));
    factor_.factorize(H, diagonal, terms, kLeastPivot);
    solved_normal_ = normal_;
    factor_.solve(solved_normal_);

    const Vector roots = factor_.inverse_roots(r_.size());
    is_regular_ = kAll;
    for (Index t = 0; t < r_.size(); ++t) {
      const Index j = t % design_.columns();
      const Index last = t - j + design_.columns() - 1;
      // Right sides are computed from the user's X, whose centre adds to their rounding.
      const Lanes noise = sqrt(H(t, t)) + abs(design_.centre()[j]) * sqrt(H(last, last));
      condition_ = max(condition_, roots[t] * roots[t] * sqrt(H(t, t)) * noise);
      is_regular_ &= is_held_[t] | (roots[t] > 0);
    }
    if (!is_kinked_) is_regular_ &= condition_ <= kLargestCondition;
  }

  [[nodiscard]] KktPoint times(const KktPoint& v) const {
    KktPoint image{Vector(r_.size()), dot(normal_, v.x), Vector(v.rows.size())};
    const Pass pass{.x = v.x, .gradient = image.x, .outputs = problem_.outputs()};
    design_.pass(pass, [&](const Block& block) {
      if (problem_.loss().is_softmax()) centre_rows(block);
      problem_.for_entries(block, [&](Index k, Index i, Lanes& score) {
        if (is_kinked_) image.rows[i] = problem_.signs(0, i) * score;
        score = is_kinked_ ? problem_.signs(0, i) * v.rows[i]
                           : curvatures_[problem_.place(k, i)] * score;
      });
    });
    for (Index t = 0; t < r_.size(); ++t) image.x[t] += r_.l2[t] * v.x[t] + normal_[t] * v.ball;
    for (const Vector& term : terms_) add_multiple(dot(term, v.x), term, image.x);
    return image;
  }

  // Takes off each row's scores their mean under the softmax's probabilities. That of a class
  // with a majority goes first, since the probabilities sum to one only up to rounding.
  void centre_rows(const Block& block) const {
    std::array<Lanes, kMostBlockRows> tops{};
    problem_.for_entries(block, [&](Index k, Index i, Lanes& score) {
      Lanes& top = tops[i - block.first];
      top = 2 * curvatures_[problem_.place(k, i)] > problem_.weights(0, i) ? score : top;
    });
    problem_.for_entries(block,
                         [&](Index, Index i, Lanes& score) { score -= tops[i - block.first]; });
    std::array<Lanes, kMostBlockRows> means{};
    problem_.for_entries(block, [&](Index k, Index i, Lanes& score) {
      means[i - block.first] +=
          ratio(curvatures_[problem_.place(k, i)], problem_.weights(0, i)) * score;
    });
    problem_.for_entries(block,
                         [&](Index, Index i, Lanes& score) { score -= means[i - block.first]; });
  }

  [[nodiscard]] KktPoint approximate(const KktPoint& right) const {
    KktPoint v{Vector(r_.size()), kZero, Vector(right.rows.size())};
    if (is_kinked_) {
      design_.pass({.gradient = v.x}, [&](const Block& block) {
        problem_.for_entries(block, [&](Index, Index i, Lanes& score) {
          score =
              curvatures_[i] > 0 ? problem_.signs(0, i) * curvatures_[i] * right.rows[i] : kZero;
        });
      });
    }
    const Lanes along = is_finite(r_.radius) ? right.ball : kZero;
    add_multiple(kOne, right.x, v.x);
    add_multiple(ball_stiffness_ * along, normal_, v.x);
    factor_.solve(v.x);
    v.ball = ratio(dot(normal_, v.x) - along, dot(normal_, solved_normal_));
    add_multiple(-v.ball, solved_normal_, v.x);
    if (!is_kinked_) return v;
    design_.pass({.x = v.x}, [&](const Block& block) {
      problem_.for_entries(block, [&](Index, Index i, Lanes& score) {
        const Lanes miss = problem_.signs(0, i) * score - right.rows[i];
        v.rows[i] = curvatures_[i] > 0 ? curvatures_[i] * miss : kZero;
      });
    });
    return v;
  }

  Problem& problem_;
  const Design& design_;
  const Penalty& r_;
  Masks is_held_;
  Vector normal_, solved_normal_;  // Of the ball, and times the inverse of the factorised matrix.
  std::vector<Vector> terms_;
  bool is_kinked_;
  Vector sizes_ = design_.typical_sizes();
  Vector units_;
  Vector curvatures_;  // By (output, row), with the weights.
  Lanes ball_stiffness_{}, condition_{};
  Factor factor_;
  Mask is_regular_{};
};

}  // namespace jaxerm
