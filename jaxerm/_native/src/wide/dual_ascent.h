// Dual coordinate ascent for a loss with kinks under λ‖θ‖²/2, on a sparse X (Hsieh and others,
// 2008). Rows come in a random order, and those that are firmly on one line of the loss sit out.
//
// The slopes must balance if there is an intercept. That constraint gets a quadratic penalty, and
// the intercept, which is its multiplier, is updated after each pass over the rows.
#pragma once

#include <random>

#include "objective.h"

namespace jaxerm::wide {

class DualAscent {
 public:
  static bool serves(const Objective& f) { return f.A.rows() && f.r.plain_ridge() > 0; }

  // Starts from the loss term's multipliers, for which the objective's gradient must stand.
  explicit DualAscent(Objective& objective)
      : f_(objective), kinks_(f_.loss.kinks()), ridge_(f_.r.plain_ridge()), rows_(f_.call.rows()) {
    for (Index t = f_.A.intercepts(); t < f_.A.entries(); ++t) f_.x[t] = -f_.gradient[t] / ridge_;
    const Problem& sample = f_.loss.rows();
    Numbers ones(f_.A.entries());
    std::ranges::fill(ones.lanes(), kOne);
    double mean_square = 0;
    for (Index i = 0; i < std::ssize(rows_); ++i) {
      const auto of = [&](const RowValues& values) { return values(0, i / kLanes)[i % kLanes]; };
      const double squares = std::visit(
          [&](const auto& X) { return X.moments(i, ones.lanes()).second; }, *f_.A.rows());
      rows_[i] = {of(sample.weights), of(sample.signs), of(sample.shifts), squares, 0};
      mean_square += rows_[i].weight * squares;
    }
    ones_ = f_.A.intercepts() > 0 ? kInterceptShare * mean_square : 0;
    for (Row& row : rows_) {
      row.stiffness =
          std::min(kOverRelaxation * ridge_ / (row.weight * (row.stiffness + ones_)), 1e100);
    }
  }

  // Makes passes until the gap seems to be below the share `tol` of the objective, or the work
  // exceeds its budget. Then leaves balanced multipliers.
  void run(double tol) {
    std::vector<std::int32_t> active;
    dual_ = -ridge_ / 2 * (f_.x.dot(f_.x) - intercept() * intercept());
    imbalance_ = 0;
    for (Index i = 0; i < std::ssize(rows_); ++i) {
      Row& row = rows_[i];
      row.slope = f_.loss.multipliers[i];
      dual_ -= row.weight * (kinks_.conjugate(row.slope) + row.slope * row.shift);
      imbalance_ += row.weight * row.sign * row.slope;
      const bool sits_out = is_firm(row.slope, row.sign * f_.at.values[i] - row.shift, 4 * margin_);
      if (row.weight > 0 && !sits_out) active.push_back(static_cast<std::int32_t>(i));
    }
    for (bool is_done = false; !is_done && has_budget();) {
      f_.call.stop_if_interrupted();
      shuffle(active);
      visits_ += std::ssize(active) + kLeastVisits;
      const double gap = std::visit([&](const auto& X) { return pass(X, active); }, *f_.A.rows());
      if (f_.A.intercepts() > 0) f_.x[0] -= imbalance_ * ones_ / ridge_;
      is_done = !(gap > tol * f_.scale_of(dual_ + gap));
    }
    balance();
  }

  [[nodiscard]] bool has_budget() const { return visits_ < kBudget * std::ssize(rows_); }

 private:
  // The intercept counts as a feature with this share of the rows' mean square.
  static constexpr double kInterceptShare = 1.0 / 16;
  // Each step goes this far past the row's own optimum, which spares passes at a weak penalty.
  static constexpr double kOverRelaxation = 1.3;
  // In visits to each row. Beyond it, a second-order method is the better bet.
  static constexpr Index kBudget = 256;
  static constexpr Index kLeastVisits = 16;  // What any pass counts as.

  struct Row {
    double weight, sign, shift;
    double stiffness;  // The step in its slope for each unit of its input.
    double slope;
  };

  [[nodiscard]] double intercept() const { return f_.A.intercepts() > 0 ? f_.x[0] : 0; }

  // Whether a slope would stay optimal if the input u moved by this margin.
  [[nodiscard]] bool is_firm(double slope, double u, double margin) const {
    return (slope == kinks_.low && u < kinks_.left - margin) ||
           (slope == kinks_.high && u > kinks_.right + margin) ||
           (slope == 0 && u > kinks_.left + margin && u < kinks_.right - margin);
  }

  // The standard's own shuffle differs from one library to the next.
  void shuffle(std::vector<std::int32_t>& order) {
    for (size_t k = order.size(); k > 1; --k) {
      std::swap(order[k - 1], order[(random_() >> 32) * k >> 32]);
    }
  }

  // Returns the gap as the rows see it, each when its turn comes.
  template <class Lines>
  double pass(const Lines& X, std::vector<std::int32_t>& active) {
    double gap = 0;
    double largest = 0;  // Of the changes that rows make to their own inputs.
    size_t kept = 0;
    for (size_t k = 0; k < active.size(); ++k) {
      const auto ahead = [&](size_t count) {
        return active[std::min(k + count, active.size() - 1)];
      };
      __builtin_prefetch(&rows_[ahead(8)]);
      X.prefetch(ahead(3), ahead(8));
      Row& row = rows_[active[k]];
      const double u = row.sign * (X.dot(active[k], f_.x.lanes()) + intercept()) - row.shift;
      if (is_firm(row.slope, u, margin_)) continue;
      const Index i = active[kept++] = active[k];
      const double old = std::exchange(row.slope, kinks_.slope(u, row.slope, row.stiffness));
      const double change = row.slope - old;
      gap += row.weight * (kinks_.value(u) + kinks_.conjugate(old) - old * u);
      if (change == 0) continue;
      const double moved = kOverRelaxation * change / row.stiffness;
      largest = std::max(largest, std::abs(moved));
      dual_ += row.weight *
               (change * (u - moved / 2) + kinks_.conjugate(old) - kinks_.conjugate(row.slope));
      const double pull = row.weight * row.sign * change;
      imbalance_ += pull;
      X.add(i, -pull / ridge_, f_.x.lanes());
      if (f_.A.intercepts() > 0) f_.x[0] -= pull * ones_ / ridge_;
    }
    active.resize(kept);
    margin_ = largest / 2;
    return gap;
  }

  // Takes the imbalance off the rows on kinks, which costs the gap nothing to first order. What
  // they have no room for is taken by scaling down the slopes of the heavier sign.
  void balance() {
    const auto room = [&](const Row& row) {
      const double nearest = std::min(row.slope - kinks_.low, kinks_.high - row.slope);
      return std::min(nearest, std::abs(row.slope));
    };
    const auto spread = [&](auto capacity) {
      double imbalance = 0;
      double total = 0;
      for (const Row& row : rows_) imbalance += row.weight * row.sign * row.slope;
      for (const Row& row : rows_) total += row.weight * capacity(row, imbalance);
      const double share = total > 0 ? clip(imbalance / total, -1, 1) : 0;
      for (Row& row : rows_) row.slope -= row.sign * share * capacity(row, imbalance);
    };
    if (f_.A.intercepts() > 0) {
      spread([&](const Row& row, double /*imbalance*/) { return room(row); });
      spread([](const Row& row, double imbalance) {
        return std::max(row.sign * row.slope * sign(imbalance), 0.0);
      });
    }
    for (Index i = 0; i < std::ssize(rows_); ++i) {
      f_.loss.multipliers[i] = clip(rows_[i].slope, kinks_.low, kinks_.high);
    }
  }

  Objective& f_;
  Kinks<double> kinks_;
  double ridge_;
  std::vector<Row> rows_;
  double ones_ = 0;  // The square of the intercept's entry in each row.
  double dual_ = 0, imbalance_ = 0;
  double margin_ = kInfinity;
  Index visits_ = 0;
  // Knuth's constants. Only the high bits are used.
  std::linear_congruential_engine<std::uint64_t, 6364136223846793005, 1442695040888963407, 0>
      random_;
};

}  // namespace jaxerm::wide
