// The model of limited-memory BFGS, for a ridge or an ℓ2 ball on a shared X.
//
// H starts from a multiple of one Gram matrix, which all members and outputs share, and takes in
// how the latest steps changed the gradient. No step costs more than a pass over X.
#pragma once

#include <deque>

#include "model.h"
#include "tridiagonal.h"

namespace jaxerm {

class SecantModel final : public Model {
 public:
  explicit SecantModel(Problem& problem)
      : problem_(problem), design_(problem.design()), r_(problem.penalty) {}

  static bool serves(const Problem& problem) {
    const Penalty& r = problem.penalty;
    return !r.has_pieces && r.has_ridge(problem.design()) &&
           problem.design().layout() != Layout::kOwnDesigns;
  }

  void forget() override {
    secants_.clear();
    formed_at_ = 0;
  }

  void refresh(const Evaluation& at, double steps_left, Precision least) override {
    double total = 0;
    for (const Lanes sum : at.curvature_sums) total += sum_of_lanes(sum) / kLanes;
    total = std::max(total / static_cast<double>(problem_.outputs()), 1e-300);
    const double cost = (design_.pooled_cost() + std::pow(design_.features(), 3) / 4) /
                        design_.pass_cost(problem_.outputs());
    const bool has_drifted = std::abs(total - formed_at_) > kDrift * formed_at_;
    ++age_;
    const Precision precision = suits_single(total) ? least : Precision::kDouble;
    if (formed_at_ == 0 || precision < precision_ ||
        (has_drifted && age_ > cost / 2 && steps_left > cost / 2)) {
      precision_ = precision;
      form();
      formed_at_ = total;
      age_ = 0;
    }
    multiples_ = at.curvature_sums;
    for (Lanes& multiple : multiples_)
      multiple = max(multiple / formed_at_, kZero + kLeastMultiple);
  }

  void learn(const Vector& step, const Vector& change) override {
    if (std::ssize(secants_) == kMemory) secants_.pop_back();
    secants_.push_front({step, change});
  }

  void expand(ConstSpan x, ConstSpan g) override {
    x_.assign(x.begin(), x.end());
    gradient_.assign(g.begin(), g.end());
  }

  Vector minimize(Lanes /*tie*/, Mask /*open*/) override {
    Vector z = r_.gradient(x_);
    add_multiple(kOne, gradient_, z);
    solve(z);
    for (Index t = 0; t < r_.size(); ++t) z[t] = x_[t] - z[t];
    return z;
  }

  // Nocedal's two loops. The ridge is added to each secant here, since it changes along a path.
  void solve(Span v) const override {
    Vector inverses;
    Vector shares;
    const auto change = [&](const Secant& s, Index t) {
      return s.change[t] + r_.l2[t] * s.step[t];
    };
    for (const Secant& secant : secants_) {
      Lanes energy = kZero;
      Lanes along = kZero;
      for (Index t = 0; t < r_.size(); ++t) {
        energy += secant.step[t] * change(secant, t);
        along += secant.step[t] * v[t];
      }
      inverses.push_back(energy > 1e-290 ? 1 / energy : kZero);
      const Lanes share = shares.emplace_back(inverses.back() * along);
      for (Index t = 0; t < r_.size(); ++t) v[t] -= share * change(secant, t);
    }
    precondition(v);
    for (Index a = std::ssize(secants_); a-- > 0;) {
      Lanes along = kZero;
      for (Index t = 0; t < r_.size(); ++t) along += change(secants_[a], t) * v[t];
      add_multiple(shares[a] - inverses[a] * along, secants_[a].step, v);
    }
  }

  [[nodiscard]] double patience() const override { return 12; }

 private:
  static constexpr Index kMemory = 12;
  static constexpr Index kOutputsAtOnce = 6;
  // A Gram matrix is kept until the mean curvature has changed by this share.
  static constexpr double kDrift = 0.15;
  static constexpr double kLeastRidge = 0x1p-17;
  static constexpr double kLeastMultiple = 0x1p-30;

  struct Secant {
    Vector step, change;
  };

  // Whether the ridge stands clear of single precision's errors, at this mean curvature.
  [[nodiscard]] bool suits_single(double curvature) const {
    const double share = kLeastRidge * curvature / static_cast<double>(design_.call().rows());
    Mask is_lost = kNone;
    for (Index j = 0; j < design_.features(); ++j) {
      const Lanes ridge = r_.ball == Ball::kNone || any(r_.multiplier > 0) ? r_.l2[j] : kInfinite;
      is_lost |= ridge < share * design_.norms()[j] * design_.norms()[j];
    }
    return !any(is_lost);
  }

  // Takes the intercept out of the Gram matrix, and scales the rest so that the ridge is uniform.
  void form() {
    model_curvatures(problem_);
    const Span means = problem_.row_numbers.span().first(design_.rows());
    const double share = 1 / static_cast<double>(problem_.outputs());
    const double coupling = problem_.loss().is_softmax() ? 1 : 0;
    problem_.over_rows(0, [&](const Block& block) {
      problem_.for_entries(block, [&](Index k, Index i, Lanes&) {
        const Lanes q = problem_.row_numbers[problem_.place(k, i)];
        means[i] = (k > 0 ? means[i] : kZero) +
                   share * q * max(1 - coupling * ratio(q, problem_.weights(0, i)), kZero);
      });
    });
    Vector G = design_.pooled_gram(means, precision_);
    const Index features = design_.features();
    const Matrix<double> entries{scalars(Span(G)), design_.row_vectors() * kLanes, 1};
    mass_ = design_.has_intercept() ? std::max(entries(features, features), 1e-300) : 0;
    means_.assign(features, 0);
    units_.assign(features, 1);
    for (Index j = 0; j < features; ++j) {
      if (design_.has_intercept()) means_[j] = entries(features, j) / mass_;
      if (r_.ball == Ball::kNone) units_[j] = std::sqrt(sum_of_lanes(r_.l2[0] / r_.l2[j]) / kLanes);
      for (Index k = 0; k <= j; ++k) {
        entries(k, j) = entries(j, k) =
            (entries(j, k) - mass_ * means_[j] * means_[k]) * units_[j] * units_[k];
      }
    }
    gram_.reduce(std::move(G), features, design_.row_vectors());
  }

  // Multiplies by the inverse of the first H.
  void precondition(Span v) const {
    const Index features = design_.features();
    Lanes ridge = kZero;
    for (Index j = 0; j < features; ++j) ridge += r_.l2[j] * (units_[j] * units_[j]);
    ridge /= static_cast<double>(features);
    problem_.centre_classes(v);
    const Index outputs = problem_.outputs();
    const Index parts = ceil_divide(outputs, kOutputsAtOnce);
    const Matrix<Lanes> x = by_rows(v, design_.columns()).transposed();
    design_.team().for_each(parts, [&](Index part) {
      const Index first = part * outputs / parts;
      const Index end = (part + 1) * outputs / parts;
      const auto level = [&](Index k) { return design_.has_intercept() ? x(features, k) : kZero; };
      Vector shifts;
      for (Index k = first; k < end; ++k) {
        for (Index j = 0; j < features; ++j) x(j, k) = (x(j, k) - means_[j] * level(k)) * units_[j];
        shifts.push_back(ridge / multiples_[k]);
      }
      gram_.solve(x.from(0, first), shifts);
      for (Index k = first; k < end; ++k) {
        const Lanes inverse = 1 / multiples_[k];
        Lanes mean = kZero;
        for (Index j = 0; j < features; ++j) mean += means_[j] * (x(j, k) *= units_[j] * inverse);
        if (design_.has_intercept()) x(features, k) = level(k) * inverse / mass_ - mean;
      }
    });
    problem_.centre_classes(v);
  }

  Problem& problem_;
  const Design& design_;
  const Penalty& r_;
  Tridiagonal gram_;
  Precision precision_ = Precision::kDouble;
  double mass_ = 0;  // The intercept's entry of the Gram matrix.
  std::vector<double> means_, units_;
  double formed_at_ = 0;  // The mean curvature that the Gram matrix has, or 0 if there is none.
  double age_ = 0;        // In steps.
  Vector multiples_;      // Of the Gram matrix, for each output.
  std::deque<Secant> secants_;  // The latest first.
  Vector x_, gradient_;
};

}  // namespace jaxerm
