// A design A = [1, X] or A = X, stored by columns, and its products with some of them.
//
// The columns of a group lie side by side. Features with no nonzero entry are left out wherever
// their coefficients must be zero. With K outputs, entry t = column · K + output of a vector x is a
// coefficient, and a vector over the rows has one output after another.
#pragma once

#include <optional>
#include <variant>

#include "../call.h"
#include "../team.h"
#include "lines.h"
#include "numbers.h"

namespace jaxerm::wide {

// The entries of x that a product takes, in the order of its operand or its result.
struct Selection {
  struct Entry {
    std::int32_t column, output;
    Index cost;  // Of the products up to and including this one.
  };

  [[nodiscard]] Index size() const { return std::ssize(entries); }
  [[nodiscard]] Index cost() const { return entries.empty() ? 0 : entries.back().cost; }

  std::vector<Entry> entries;
};

class Columns {
 public:
  using SparseRows = std::variant<SparseLines<float>, SparseLines<double>>;

  Columns(const Call& call, Index member, Team& team, bool with_rows)
      : call_(call),
        member_(member),
        outputs_(call.settings().outputs),
        intercepts_(call.settings().has_intercept),
        vectors_(ceil_divide(call.rows(), kLanes)) {
    const bool is_double = call.epsilon(call.has(kEntries) ? kEntries : kX) == kEpsilon;
    if (call.is_sparse()) {
      is_double ? load_sparse<double>(team, with_rows) : load_sparse<float>(team, with_rows);
    } else {
      is_double ? load_dense<double>(team) : load_dense<float>(team);
    }
    costs_.resize(count());
    std::visit(
        [&](const auto& lines) {
          for (Index c = 0; c < count(); ++c) costs_[c] = lines.cost(c);
        },
        *lines_);
    for (Index t = 0; t < entries(); ++t) select(t, all_);
    measure(team);
  }

  [[nodiscard]] Index count() const { return intercepts_ + std::ssize(features_); }
  [[nodiscard]] Index outputs() const { return outputs_; }
  [[nodiscard]] Index entries() const { return count() * outputs_; }
  // How many entries of x, the first ones, are intercepts.
  [[nodiscard]] Index intercepts() const { return intercepts_ * outputs_; }
  // The user's number for the feature in a column.
  [[nodiscard]] Index feature(Index column) const { return features_[column - intercepts_]; }
  [[nodiscard]] Index place(const Selection::Entry& entry) const {
    return entry.column * outputs_ + entry.output;
  }
  [[nodiscard]] const Selection& all() const { return all_; }
  // The Euclidean norm of the column of entry t.
  [[nodiscard]] double norm(Index t) const { return norms_[t]; }
  [[nodiscard]] const Numbers& norms() const { return norms_; }
  [[nodiscard]] bool is_finite() const { return is_finite_; }
  // The most terms that a score is the sum of.
  [[nodiscard]] Index longest_row() const { return longest_row_ + kMostParts; }
  // The rows of X alone, if it is sparse and they were asked for. Their places are columns of A.
  [[nodiscard]] const std::optional<SparseRows>& rows() const { return rows_; }

  [[nodiscard]] Numbers over_rows() const { return Numbers(outputs_ * vectors_ * kLanes); }

  void select(Index t, Selection& selection) const {
    const auto column = static_cast<std::int32_t>(outputs_ == 1 ? t : t / outputs_);
    selection.entries.push_back({column, static_cast<std::int32_t>(t - column * outputs_),
                                 selection.cost() + costs_[column]});
  }

  // Adds the selected columns, times v, to the scores.
  void add_product(const Selection& selection, const Numbers& v, Numbers& scores,
                   Team& team) const {
    const Index parts = parts_of(selection, 8 * outputs_ * call_.rows());
    std::vector<Numbers> partial(parts - 1);
    in_parts(selection, parts, team, [&](const auto& lines, Index part, Index first, Index end) {
      const Span sums = (part == 0 ? scores : partial[part - 1] = over_rows()).lanes();
      for (Index a = first; a < end; ++a) {
        const Selection::Entry& entry = selection.entries[a];
        if (v[a] != 0) lines.add(entry.column, v[a], sums.subspan(entry.output * vectors_));
      }
    });
    for (const Numbers& sums : partial) scores.add(1, sums);
  }

  // Returns the products of the selected columns with a vector over the rows.
  [[nodiscard]] Numbers correlate(const Selection& selection, const Numbers& v, Team& team) const {
    Numbers products(selection.size());
    in_parts(selection, parts_of(selection, 0), team,
             [&](const auto& lines, Index /*part*/, Index first, Index end) {
               for (Index a = first; a < end; ++a) {
                 const Selection::Entry& entry = selection.entries[a];
                 products[a] = lines.dot(entry.column, v.lanes().subspan(entry.output * vectors_));
               }
             });
    return products;
  }

  // Calls use(a, moments) for each place a in the selection, on several threads.
  template <class Use>
  void for_moments(const Selection& selection, const Numbers& weights, Team& team, Use use) const {
    in_parts(selection, parts_of(selection, 0), team,
             [&](const auto& lines, Index /*part*/, Index first, Index end) {
               for (Index a = first; a < end; ++a) {
                 use(a, lines.moments(selection.entries[a].column, weights.lanes()));
               }
             });
  }

  // Returns √(Σ wᵢAᵢⱼ²) for the column j of each entry.
  [[nodiscard]] Numbers weighted_norms(const Numbers& weights, Team& team) const {
    Numbers norms(entries());
    // The constant covers squares that underflow.
    for_moments(all_, weights, team,
                [&](Index t, Moments sums) { norms[t] = std::sqrt(sums.second) + 1e-150; });
    return norms;
  }

 private:
  static constexpr Index kMostParts = 16;
  static constexpr Index kCyclesPerPart = Index{1} << 15;

  // The division depends on the shapes alone, so that no sum depends on the number of threads.
  static Index parts_of(const Selection& selection, Index overhead) {
    return static_cast<Index>(std::bit_floor<size_t>(
        std::clamp(selection.cost() / (kCyclesPerPart + overhead), Index{1}, kMostParts)));
  }

  template <class Part>
  void in_parts(const Selection& selection, Index parts, Team& team, const Part& part) const {
    call_.stop_if_interrupted();
    const auto boundary = [&](Index k) {
      return std::ranges::upper_bound(selection.entries, selection.cost() * k / parts, {},
                                      &Selection::Entry::cost) -
             selection.entries.begin();
    };
    team.for_each(parts, [&](Index k) {
      std::visit([&](const auto& lines) { part(lines, k, boundary(k), boundary(k + 1)); }, *lines_);
    });
  }

  // Puts the features of each group side by side, and returns each feature's column.
  std::vector<std::int32_t> arrange() {
    if (call_.has(kGroups)) {
      const Table labels = call_.of(kGroups, member_);

      std::ranges::stable_sort(features_, {},
                               [&](Index j) { return labels.integer(j, call_.features()); });
    }
    std::vector<std::int32_t> columns(call_.features());
    for (Index c = intercepts_; c < count(); ++c)
      columns[feature(c)] = static_cast<std::int32_t>(c);
    return columns;
  }

  template <class Entry>
  void load_dense(Team& team) {
    constexpr Index kTileRows = 128;
    const Index rows = call_.rows();
    const Index features = call_.features();
    features_.resize(features);
    std::iota(features_.begin(), features_.end(), 0);
    const std::vector<std::int32_t> columns = arrange();
    auto& lines = std::get<DenseLines<Entry>>(lines_.emplace(DenseLines<Entry>(count(), rows)));
    longest_row_ = count();
    const Table X = call_.of(kX, member_);
    const auto copy_square = [&](Index i, Index j) {
      Square square{};
      for (Index r = 0; r < std::min(kLanes, rows - i); ++r) {
        square[r] = j + kLanes <= features ? X.consecutive(i + r, j) : by_lane([&](Index lane) {
          return j + lane < features ? X(i + r, j + lane) : 0;
        });
      }
      square = transposed(square);
      for (Index c = 0; c < std::min(kLanes, features - j); ++c)
        lines.set(columns[j + c], i, square[c]);
    };
    const Index blocks = ceil_divide(features, kLanes);
    team.for_each(team.size(), [&](Index part) {
      for (Index top = 0; top < rows; top += kTileRows) {
        for (Index b = part * blocks / team.size(); b < (part + 1) * blocks / team.size(); ++b) {
          for (Index i = top; i < std::min(top + kTileRows, rows); i += kLanes)
            copy_square(i, b * kLanes);
        }
      }
    });
    for (Index i = 0; i < rows && intercepts_ > 0; i += kLanes) {
      lines.set(0, i, by_lane([&](Index lane) { return i + lane < rows ? 1.0 : 0.0; }));
    }
  }

  template <class Entry>
  void load_sparse(Team& team, bool with_rows) {
    std::vector<Index> by_feature(call_.features());
    std::vector<Index> by_row(call_.rows());
    for_nonzeros<Entry>([&](Index i, Index j, double /*value*/) { ++by_row[i], ++by_feature[j]; });
    longest_row_ = std::ranges::max(by_row) + intercepts_;
    const bool keeps_all = call_.has(kStart) || call_.has(kLower) || call_.has(kUpper);
    // Short columns come in order of length, so that the processor foresees the ends of their
    // loops.
    std::array<std::vector<Index>, 64> by_length;
    for (Index j = 0; j < call_.features(); ++j) {
      if (keeps_all || by_feature[j] > 0)
        by_length[std::min<Index>(by_feature[j], 63)].push_back(j);
    }
    for (const auto& some : by_length) features_.insert(features_.end(), some.begin(), some.end());
    const std::vector<std::int32_t> columns = arrange();
    std::vector<Index> by_column(count(), call_.rows());
    for (Index c = intercepts_; c < count(); ++c) by_column[c] = by_feature[feature(c)];
    team.for_each(with_rows ? 2 : 1, [&](Index is_rows) {
      if (is_rows != 0) {
        rows_.emplace(SparseLines<Entry>(by_row, [&](auto put) {
          for_nonzeros<Entry>([&](Index i, Index j, double value) { put(i, columns[j], value); });
        }));
        return;
      }
      lines_.emplace(SparseLines<Entry>(by_column, [&](auto put) {
        for (Index i = 0; i < call_.rows() * intercepts_; ++i) put(0, i, 1);
        for_nonzeros<Entry>([&](Index i, Index j, double value) { put(columns[j], i, value); });
      }));
    });
  }

  // Calls visit(row, feature, value) for the nonzeros of a sparse X, and checks every index.
  template <class Entry, class Visit>
  void for_nonzeros(Visit visit) const {
    const bool by_rows = call_.settings().input == Input::kSparseRows;
    const size_t length = by_rows ? call_.features() : call_.rows();
    const Table starts = call_.of(kStarts, member_);
    const Table indices = call_.of(kIndices, member_);
    const Entry* entries = call_.of(kEntries, member_).entries<Entry>();
    const Index stored = call_.has(kEntries) ? call_.length(kEntries, 1) : 0;
    const auto read = [&](const auto* places) {
      for (Index line = 0; line < (by_rows ? call_.rows() : call_.features()); ++line) {
        const Index end = starts.integer(line + 1, stored + 1);
        for (Index t = starts.integer(line, stored + 1); t < end; ++t) {
          const Index place = places[t];
          Call::require(static_cast<size_t>(place) < length);
          if (entries[t] != 0) visit(by_rows ? line : place, by_rows ? place : line, entries[t]);
        }
      }
    };
    indices.is_double ? read(indices.entries<Index>()) : read(indices.entries<std::int32_t>());
    const Table block = call_.of(kX, member_);
    for (Index c = 0; c < call_.length(kX, 1); ++c) {
      const Index j = call_.of(kPlaces, member_).integer(c, call_.features());
      for (Index i = 0; i < call_.rows(); ++i) {
        if (block(i, c) != 0) visit(i, j, block(i, c));
      }
    }
  }

  void measure(Team& team) {
    Numbers ones = over_rows();
    std::ranges::fill(ones.lanes(), kOne);
    norms_ = weighted_norms(ones, team);
    if (std::isfinite(norms_.dot(norms_))) return;
    is_finite_ = !std::isnan(sum_of_products_with_zero(team));
  }

  // It is NaN if an entry is not finite, and not if their squares merely overflow.
  [[nodiscard]] double sum_of_products_with_zero(Team& team) const {
    const Numbers products = correlate(all_, over_rows(), team);
    return products.dot(products);
  }

  const Call& call_;
  Index member_, outputs_, intercepts_;
  Index vectors_;  // That hold the rows of one output.
  std::vector<Index> features_, costs_;
  std::optional<
      std::variant<DenseLines<float>, DenseLines<double>, SparseLines<float>, SparseLines<double>>>
      lines_;
  std::optional<SparseRows> rows_;
  Selection all_;
  Numbers norms_;
  Index longest_row_ = 0;
  bool is_finite_ = true;
};

}  // namespace jaxerm::wide
