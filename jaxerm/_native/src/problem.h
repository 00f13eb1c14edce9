// One problem in each lane: minimise
//
//     Σ wᵢ φ(uᵢ) + r(x),      where u = sign · Ax - shift and Σ wᵢ = 1.
//
// For each output, x holds θ and then any intercept of the centred design. Sums over the rows also
// run over the outputs.
#pragma once

#include <optional>

#include "penalty.h"
#include "sample.h"

namespace jaxerm {

// Sums over the rows at one point, with s = φ'(u) and c = φ''(u).
struct Evaluation {
  Vector gradient;  // Of the loss, Aᵀ(w · sign · s). It may be left out.
  Lanes loss;
  Lanes slope_norm;       // ‖ws‖
  Lanes curvature_norm;   // ‖wc‖
  Vector curvature_sums;  // Σ wc for each output.
  // What has been added to the errors of a pass in double precision: to the norm of those in the
  // inputs, to the loss, and to each entry of the gradient, in units of its column's norm.
  Lanes input_drift, loss_drift, gradient_drift;
  Index number;  // It counts the problem's passes, and is 0 if there was none.

  [[nodiscard]] Mask is_finite() const {
    return jaxerm::is_finite(loss + slope_norm + curvature_norm +
                             (is_exact() ? kZero : dot(gradient, gradient)));
  }
  [[nodiscard]] Lanes drift() const { return input_drift * slope_norm + loss_drift; }
  [[nodiscard]] bool is_exact() const { return !any(input_drift != 0); }
};

// Fills in the tangents of output k, from row `first` on.
using Tangents = std::function<void(Index k, Index first, std::span<Tangent>)>;

class Problem : public Sample {
 public:
  explicit Problem(const Design& design) : Sample(design) {
    inputs.resize(outputs_ * design.rows());
    for (Buffer* each : {&row_numbers, &slopes_}) each->resize(outputs_ * design.rows());
  }

  [[nodiscard]] Index size() const { return outputs_ * design_.columns(); }
  [[nodiscard]] Index intercept_of(Index k) const {
    return k * design_.columns() + design_.features();
  }
  [[nodiscard]] Index place(Index k, Index i) const { return k * design_.rows() + i; }

  // Reads these members' rows, and finds where to start.
  void load_rows(const Members& members) {
    load(members);
    origin.assign(size(), kZero);
    lacks_a_class = kNone;
    baseline_.reset();
    if (design_.has_intercept()) loss_.is_robust() ? find_medians(members) : find_levels();
    robust_baseline_ = loss_.is_robust() ? winsorized_mean(losses_at_origin()) : kInfinite;
  }

  // For the softmax, takes off what the classes have in common in some columns, by default all.
  void centre_classes(Span x, Index first = 0, Index end = std::numeric_limits<Index>::max(),
                      Mask lanes = kAll) const {
    const Index columns = design_.columns();
    for (Index j = first; j < std::min(end, columns) && loss_.is_softmax(); ++j) {
      Lanes mean = kZero;
      for (Index t = j; t < size(); t += columns) mean += x[t] / static_cast<double>(outputs_);
      for (Index t = j; t < size(); t += columns) x[t] -= lanes ? mean : kZero;
    }
  }

  // Makes a pass that reads no entry of X.
  Vector over_rows(Index sums, const Body& body, Index maxima = 0) const {
    return design_.pass({.outputs = outputs_, .sums = sums, .maxima = maxima}, body);
  }

  // Calls visit(output, row, that entry of the block's scores).
  template <class Visit>
  void for_entries(const Block& block, Visit visit) const {
    for (Index k = 0; k < outputs_; ++k) {
      Lanes* scores = &block.scores[k * block.size];
      for (Index r = 0; r < block.size; ++r) visit(k, block.first + r, scores[r]);
    }
  }

  // Turns a block's scores into inputs, or adds changes of the scores to the present `inputs`.
  // A row of weight zero gets 0, so that it cannot overflow.
  void to_inputs(const Block& block, bool are_changes = false) const {
    const RowValues::Output w = weights.of(0);
    for (Index k = 0; k < outputs_; ++k) {
      const RowValues::Output sign = signs.of(k);
      const RowValues::Output shift = shifts.of(k);
      const Lanes* earlier = &inputs[place(k, 0)];
      for (Index i = block.first; Lanes & score : block.of_output(k)) {
        score = w[i] > 0 ? sign[i] * score + (are_changes ? earlier[i] : -shift[i]) : kZero;
        ++i;
      }
    }
    loss_.normalize(block.scores, block.size);
  }

  void tangents_at(ConstSpan u, Index k, Index first, std::span<Tangent> tangents) const {
    loss_.with_profile(k, [&](auto profile) {
      for (Index r = 0; r < std::ssize(tangents); ++r) {
        tangents[r] = profile(u[r], targets(k, first + r));
      }
    });
  }

  // The tangents at `inputs`.
  [[nodiscard]] Tangents tangents() const {
    return [this](Index k, Index first, std::span<Tangent> tangents) {
      tangents_at(inputs.span().subspan(place(k, first)), k, first, tangents);
    };
  }

  // As `for_entries`, with each entry's tangent as a last argument.
  template <class Visit>
  void for_tangents(const Block& block, const Tangents& tangents, Visit visit) const {
    std::array<Tangent, kMostBlockRows> own;
    for (Index k = 0; k < outputs_; ++k) {
      tangents(k, block.first, std::span(own).first(block.size));
      Lanes* scores = &block.scores[k * block.size];
      for (Index r = 0; r < block.size; ++r) visit(k, block.first + r, scores[r], own[r]);
    }
  }

  // The tangents at the inputs that stand in a block's scores.
  [[nodiscard]] Tangents tangents_in(const Block& block) const {
    return [this, &block](Index k, Index first, std::span<Tangent> tangents) {
      tangents_at(block.of_output(k), k, first, tangents);
    };
  }

  // Makes one pass over X, and leaves `inputs` at x.
  Evaluation evaluate(ConstSpan x, bool with_gradient, Precision precision = Precision::kDouble) {
    return evaluate(x, with_gradient, precision, x, nullptr);
  }

  // Does so in single precision, given the step from the latest evaluation.
  // Only changes are multiplied, so the errors shrink with the step.
  Evaluation evaluate_after(const Evaluation& latest, ConstSpan step, ConstSpan x) {
    return evaluate(x, true, Precision::kSingle, step, &latest);
  }
  // Does so for a quadratic loss with no pass, given the Hessian times the step. `inputs` stay.
  [[nodiscard]] Evaluation extrapolate(const Evaluation& from, ConstSpan step, ConstSpan change,
                                       ConstSpan x) const {
    const Lanes curvature = loss_.peak_curvature() * largest_weight;
    const Lanes length = design_.score_norm(step);
    const double relative = kCarried + design_.sum_error();
    Evaluation at = from;
    at.number = 0;
    add_multiple(kOne, change, at.gradient);
    at.loss = max(from.loss + dot(from.gradient, step) + dot(change, step) / 2, kZero);
    at.input_drift = kCarried * length + kUnderflow;
    at.gradient_drift = relative * curvature * length;
    carry(from, x, at);
    at.loss_drift += relative * from.loss + at.gradient_drift * length;
    at.slope_norm = sqrt(2 * curvature * (at.loss + at.loss_drift));
    return at;
  }

  [[nodiscard]] bool is_latest(const Evaluation& at) const { return at.number == evaluations_; }

  // Sets `row_numbers` to a function of each entry's weight, input and tangent, and returns them.
  template <class Function>
  ConstSpan of_tangents(Function function) {
    over_rows(0, [&](const Block& block) {
      for_tangents(block, tangents(), [&](Index k, Index i, Lanes&, const Tangent& tangent) {
        row_numbers[place(k, i)] = function(weights(0, i), inputs[place(k, i)], tangent);
      });
    });
    return row_numbers.span();
  }

  // The loss at the origin.
  [[nodiscard]] Lanes baseline() const {
    if (!baseline_) baseline_ = mean(losses_at_origin(), [](Lanes loss) { return loss; });
    return *baseline_;
  }

  // Returns the part of an objective that `tol` is relative to.
  [[nodiscard]] Lanes tolerance_scale(Lanes objective) const {
    return min(robust_baseline_, objective);
  }

  Penalty penalty;
  Buffer inputs;         // By (output, row).
  Buffer row_numbers;    // Room of the same shape, for whatever step is under way.
  Vector origin;         // θ = 0, with intercepts to start from.
  Mask lacks_a_class{};  // Whether an intercept alone lowers the loss for ever.

 private:
  static constexpr double kOutlierRatio = 16;
  // These bound what single precision loses to underflow, and the relative errors in float64 that
  // one evaluation hands to the next.
  static constexpr double kUnderflow = 0x1p-58;
  static constexpr double kCarried = 0x1p-40;

  Evaluation evaluate(ConstSpan x, bool with_gradient, Precision precision, ConstSpan step,
                      const Evaluation* latest) {
    enum : Index { kLoss, kSlopes, kCurvatures, kChanges, kCount };
    Vector gradient(with_gradient ? size() : 0);
    const double coupling = loss_.is_softmax() ? 1 : 0;
    const Pass pass{.x = step,
                    .gradient = gradient,
                    .outputs = outputs_,
                    .sums = kCount + outputs_,
                    .precision = precision};
    const Vector sums = design_.pass(pass, [&](const Block& block) {
      to_inputs(block, latest != nullptr);
      std::array<Lanes, kCount> totals{};
      for (Index k = 0; k < outputs_; ++k) {
        loss_.with_profile(k, [&](auto profile) {
          const RowValues::Output weight = weights.of(0);
          const RowValues::Output sign = signs.of(k);
          const RowValues::Output target = targets.of(k);
          Lanes* kept_inputs = &inputs[place(k, 0)];
          Lanes* kept_slopes = design_.has_single_passes() ? &slopes_[place(k, 0)] : nullptr;
          const bool subtracts = latest != nullptr;
          std::array<Lanes, kCount + 1> own{};
          for (Index i = block.first; Lanes & entry : block.of_output(k)) {
            const Tangent tangent = profile(kept_inputs[i] = entry, target[i]);
            const Lanes w = weight[i];
            const Lanes slope = w * sign[i] * tangent.slope;
            const Lanes curvature = w * tangent.curvature * (1 - coupling * tangent.curvature);
            const Lanes change = entry = subtracts ? slope - kept_slopes[i] : slope;
            if (kept_slopes != nullptr) kept_slopes[i] = slope;
            own[kLoss] += w * tangent.value;
            own[kSlopes] += slope * slope;
            own[kCurvatures] += curvature * curvature;
            own[kChanges] += change * change;
            own[kCount] += curvature;
            ++i;
          }
          add_multiple(kOne, ConstSpan(own).first(kCount), totals);
          block.sums[kCount + k] += own[kCount];
        });
      }
      add_multiple(kOne, totals, block.sums);
    });
    Evaluation at{std::move(gradient),
                  sums[kLoss],
                  sqrt(sums[kSlopes]),
                  sqrt(sums[kCurvatures]),
                  Vector(sums.begin() + kCount, sums.end()),
                  kZero,
                  kZero,
                  kZero,
                  ++evaluations_};
    if (precision == Precision::kDouble) return at;
    at.input_drift = design_.single_score_error() * design_.score_norm(step) + kUnderflow;
    at.gradient_drift = design_.single_sum_error() * sqrt(sums[kChanges]) + kUnderflow;
    if (latest == nullptr) return at;
    add_multiple(kOne, latest->gradient, at.gradient);
    carry(*latest, x, at);
    return at;
  }

  // Hands the errors of an evaluation on to the one at x that is built on it.
  void carry(const Evaluation& from, ConstSpan x, Evaluation& to) const {
    to.input_drift += from.input_drift + kCarried * (design_.score_norm(x) + shift_norm);
    to.gradient_drift += from.gradient_drift + (kCarried + design_.sum_error()) * from.slope_norm;
  }

  [[nodiscard]] Buffer losses_at_origin() const {
    Buffer losses(outputs_ * design_.rows());
    over_rows(0, [&](const Block& block) {
      for_entries(block, [&](Index k, Index, Lanes& score) {
        score = design_.has_intercept() ? origin[intercept_of(k)] : kZero;
      });
      to_inputs(block);
      for_tangents(block, tangents_in(block), [&](Index k, Index i, Lanes&, const Tangent& at) {
        losses[place(k, i)] = at.value;
      });
    });
    return losses;
  }

  template <class Function>
  [[nodiscard]] Lanes mean(const Buffer& values, Function function) const {
    return over_rows(1, [&](const Block& block) {
      Lanes total = kZero;
      for_entries(block, [&](Index k, Index i, Lanes&) {
        total += weights(0, i) * function(values[place(k, i)]);
      });
      block.sums[0] += total;
    })[0];
  }

  // A robust loss lets θ ignore far targets, whose losses must then not buy a loose fit. So each
  // row counts up to kOutlierRatio times the median of the positive losses.
  [[nodiscard]] Lanes winsorized_mean(const Buffer& losses) const {
    const auto share_above = [&](Lanes level) {
      return mean(losses, [&](Lanes loss) { return indicator(loss > level); });
    };
    const Lanes half = share_above(kZero) / 2;
    // Markov's inequality puts the median below this. A bisection on the exponent follows.
    Lanes median = mean(losses, [](Lanes loss) { return loss; }) / half;
    for (int bits = 128; bits > 0; bits /= 2) {
      const double factor = std::ldexp(1.0, -bits);
      median = share_above(median * factor) <= half ? median * factor : median;
    }
    const Lanes cap = kOutlierRatio * median;
    return half > 0 ? mean(losses, [&](Lanes loss) { return min(loss, cap); }) : kInfinite;
  }

  // Starts each intercept at the median target of a few rows that have weight.
  void find_medians(const Members& members) {
    const Call& call = design_.call();
    const Tables ys = call.of(kY, members);
    const Tables offsets = call.of(kOffset, members);
    const Tables given = call.of(kWeights, members, 1);
    for (Index k = 0; k < outputs_; ++k) {
      origin[intercept_of(k)] = by_lane([&](Index lane) {
        return median_of_few(call.rows(), 0, [&](Index i) {
          return given.each[lane](0, i) > 0 ? ys.each[lane](k, i) - offsets.each[lane](k, i) : NAN;
        });
      });
    }
  }

  // Starts each intercept at the mean that would make the inputs zero. A second round of the sum
  // makes that exact for a constant target.
  void find_levels() {
    enum : Index { kLevel, kResistsUp, kResistsDown, kCount };
    for (Index round = 0; round < 2; ++round) {
      const Vector sums = over_rows(kCount * outputs_, [&](const Block& block) {
        for_entries(block, [&](Index k, Index i, Lanes&) {
          const Lanes w = weights(0, i);
          const Lanes falls = signs(k, i) * escape(k, i);
          const Span own = block.sums.subspan(kCount * k);
          own[kLevel] += w * (signs(k, i) * shifts(k, i) - origin[intercept_of(k)]);
          own[kResistsUp] += falls > 0 ? kZero : w;
          own[kResistsDown] += falls < 0 ? kZero : w;
        });
      });
      for (Index k = 0; k < outputs_; ++k) {
        const ConstSpan own = ConstSpan(sums).subspan(kCount * k);
        origin[intercept_of(k)] += own[kLevel];
        if (loss_.has_no_minimum()) {
          lacks_a_class |= (own[kResistsUp] == 0) | (own[kResistsDown] == 0);
        }
      }
      if (loss_.is_margin() || loss_.is_softmax()) return;
    }
  }

  Buffer slopes_;  // The w · sign · s of the latest evaluation.
  Index evaluations_ = 0;
  mutable std::optional<Lanes> baseline_;
  Lanes robust_baseline_{};
};

}  // namespace jaxerm
