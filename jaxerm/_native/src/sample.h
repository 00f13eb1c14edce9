// The rows' part of one problem in each lane: the weights w, which sum to one, and what turns a
// score into the input u = sign · score - shift of the loss.
#pragma once

#include "design.h"
#include "losses.h"

namespace jaxerm {

// A number for each output and row. What all members share is stored once, with rows side by side.
class RowValues {
 public:
  void resize(Index outputs, Index vectors, bool is_packed) {
    data_.resize(outputs * vectors);
    vectors_ = vectors;
    stride_ = outputs > 1 ? vectors : 0;
    step_ = 1;
    is_packed_ = is_packed;
  }
  // Gives all rows and outputs one value.
  void fill(Lanes value) {
    resize(1, 1, false);
    data_[0] = value;
    step_ = 0;
  }
  [[nodiscard]] bool is_shared() const { return is_packed_; }
  Span stored(Index k) { return data_.span().subspan(k * stride_, vectors_); }

  // The numbers of one output.
  struct Output {
    const Lanes* data;
    Index step;
    bool is_packed;

    Lanes operator[](Index i) const {
      return is_packed ? broadcast(scalars(ConstSpan(data, 1))[i]) : data[i * step];
    }
  };
  [[nodiscard]] Output of(Index k) const { return {&data_[k * stride_], step_, is_packed_}; }
  Lanes operator()(Index k, Index i) const { return of(k)[i]; }

 private:
  Buffer data_;
  Index vectors_ = 0, stride_ = 0, step_ = 0;
  bool is_packed_ = false;
};

class Sample {
 public:
  explicit Sample(const Design& design)
      : design_(design), outputs_(design.call().settings().outputs) {}

  [[nodiscard]] const Design& design() const { return design_; }
  [[nodiscard]] const Loss& loss() const { return loss_; }
  [[nodiscard]] Index outputs() const { return outputs_; }

  // If the loss has no minimum, a row's falls for ever as its input goes up (1), goes down (-1),
  // or neither (0). For the softmax it is each class's score that is meant.
  [[nodiscard]] Lanes escape(Index k, Index i) const {
    if (loss_.is_softmax()) return targets(0, i) == static_cast<double>(k) ? kOne : -kOne;
    return loss_.is_deviance() ? loss_.escape_of(targets(k, i)) : kOne;
  }

  RowValues weights, signs, shifts;
  RowValues targets;  // What a profile needs of y.
  Lanes weight_norm{}, largest_weight{}, shift_norm{};
  Lanes hidden_size{};  // Bounds what is rounded in making any input, beyond the input's terms.

 protected:
  // Reads the targets, weights, offsets and loss of these members.
  void load(const Members& members) {
    const Call& call = design_.call();
    const Tables parameters = call.of(kLossParameter, members);
    loss_ = Loss(call.settings().loss, parameters(0, 0));
    load_weights(call.of(kWeights, members, 1));
    load_targets(call.of(kY, members), call.of(kOffset, members), parameters.are_same());
  }

  const Design& design_;
  Index outputs_;
  Loss loss_;

 private:
  // How numbers for the rows lie in vectors: a row of all members in each, or rows side by side.
  struct Arrangement {
    Index rows;
    bool is_across, is_packed;

    [[nodiscard]] Index vectors() const { return is_across ? ceil_divide(rows, kLanes) : rows; }
    void read(const Tables& tables, Index k, Span values) const {
      if (!is_across) return tables.read(k, values);
      for (Index i = 0; i < rows / kLanes; ++i)
        values[i] = tables.each[0].consecutive(k, i * kLanes);
      if (rows % kLanes == 0) return;
      values.back() = by_lane([&](Index lane) {
        return lane < rows % kLanes ? tables.each[0](k, rows / kLanes * kLanes + lane) : 0.0;
      });
    }
    [[nodiscard]] Lanes total(Lanes a) const { return is_across ? broadcast(sum_of_lanes(a)) : a; }
    [[nodiscard]] Lanes most(Lanes a) const { return is_across ? broadcast(largest_lane(a)) : a; }
  };

  [[nodiscard]] Arrangement arrange(bool is_shared) const {
    const bool is_one = design_.layout() == Layout::kOneMember;
    return {design_.call().rows(), is_one || is_shared, !is_one && is_shared};
  }

  void load_weights(const Tables& given) {
    const Arrangement rows = arrange(given.are_same());
    weights.resize(1, rows.vectors(), rows.is_packed);
    const Span stored = weights.stored(0);
    rows.read(given, 0, stored);
    Lanes largest = kZero;
    for (const Lanes w : stored) largest = max(largest, w);
    largest = rows.most(largest);
    Lanes sum = kZero;
    Lanes excess = kZero;  // Kahan's compensation.
    Lanes squares = kZero;
    for (Lanes& w : stored) {
      w /= largest;
      const Lanes next = sum + (w - excess);
      excess = (next - sum) - (w - excess);
      sum = next;
      squares += w * w;
    }
    const Lanes inverse = 1 / rows.total(sum);
    for (Lanes& w : stored) w *= inverse;
    largest_weight = inverse;
    weight_norm = sqrt(rows.total(squares)) * inverse;
  }

  void load_targets(const Tables& ys, const Tables& offsets, bool shares_loss) {
    const Call& call = design_.call();
    const Arrangement rows = arrange(ys.are_same() && offsets.are_same() && shares_loss);
    const Index depth = std::max(call.length(kY, 0), call.has(kOffset) ? outputs_ : 1);
    // Only what varies from row to row is stored, since reading it is part of every pass.
    const bool has_levels = !loss_.is_margin() && !loss_.is_softmax();
    const bool has_targets = loss_.is_deviance() || loss_.is_softmax();
    const bool has_shifts = has_levels || call.has(kOffset);
    const double corner = loss_.is_margin() ? loss_.corner() : 0;
    signs.fill(kOne);
    shifts.fill(broadcast(corner));
    targets.fill(kZero);
    RowValues& given = has_targets ? targets : (has_levels ? shifts : signs);
    given.resize(depth, rows.vectors(), rows.is_packed);
    if (has_shifts) shifts.resize(depth, rows.vectors(), rows.is_packed);
    Vector offset(call.has(kOffset) ? rows.vectors() : 0);
    Lanes largest_log = kZero;
    Lanes squares = kZero;
    for (Index k = 0; k < depth; ++k) {
      const Span y = given.stored(k);
      rows.read(ys, k, y);
      if (!offset.empty()) rows.read(offsets, k, offset);
      for (Index i = 0; i < rows.vectors(); ++i) {
        Lanes sign = kOne;
        Lanes shift = has_levels ? y[i] : broadcast(corner);
        if (loss_.is_margin()) {
          y[i] = sign = y[i] > 0 ? kOne : -kOne;
        } else if (loss_.is_deviance()) {
          shift = loss_.shift_of(y[i]);
          largest_log = max(largest_log, abs(shift));
          y[i] = loss_.size_of(y[i]);
        }
        if (!offset.empty()) shift -= sign * offset[i];
        if (has_shifts) shifts.stored(k)[i] = shift;
        squares += shift * shift;
      }
    }
    const bool has_unit = loss_.is_margin() || loss_.has_no_minimum();
    hidden_size = rows.most(largest_log) + (has_unit ? 1 : 0);
    shift_norm = sqrt(rows.total(squares) * static_cast<double>(depth > 1 ? 1 : outputs_)) +
                 hidden_size * std::sqrt(static_cast<double>(outputs_ * call.rows()));
  }
};

}  // namespace jaxerm
