// The nonzero entries of one design, by rows. Encoded categories make most entries of A zero.
#pragma once

#include "dense_storage.h"

namespace jaxerm {

class SparseStorage final : public Storage {
 public:
  // Threads may then `load` different blocks, of `block_rows` rows of X each.
  SparseStorage(const Dimensions& dimensions, Index block_rows, double per_row)
      : Storage(dimensions),
        block_rows_(block_rows),
        per_row_(per_row),
        blocks_(ceil_divide(size_.real_rows, block_rows)) {}

  void load(Index first, Matrix<Lanes> A) {
    Rows& rows = blocks_[first / block_rows_];
    const Index vectors = size_.row_vectors();
    for (Index r = 0; r < block_rows_; ++r) {
      rows.starts[r + 1] = rows.starts[r];
      for (Index v = 0; v < vectors; ++v)
        rows.starts[r + 1] += std::popcount(bits_of(A(r, v) != 0));
    }
    rows.columns.resize(rows.starts[block_rows_]);
    rows.values.resize(rows.starts[block_rows_]);
    Index t = 0;
    for (Index r = 0; r < block_rows_; ++r) {
      for (Index start = 0; start < vectors; start += 64 / kLanes) {
        std::uint64_t marks = 0;  // Of the nonzeros among 64 entries.
        for (Index v = start; v < std::min(start + 64 / kLanes, vectors); ++v) {
          marks |= std::uint64_t{bits_of(A(r, v) != 0)} << ((v - start) * kLanes);
        }
        for (; marks != 0; marks &= marks - 1, ++t) {
          rows.columns[t] = static_cast<std::int32_t>(start * kLanes + std::countr_zero(marks));
          rows.values[t] = DenseStorage::Double::as_scalars(A)(r, rows.columns[t]);
        }
      }
    }
  }

  void visit(const Block& block, const Products& products, const Body& body,
             Room& /*room*/) const override {
    const Rows* rows = &blocks_[block.first * size_.rows_per_vector() / block_rows_];
    prefetch_after(rows);
    Rows sizes;
    if (products.absolute) {
      sizes = *std::exchange(rows, &sizes);
      for (double& value : sizes.values) value = std::abs(value);
    }
    const Index count = block.size * size_.rows_per_vector();
    const Index width = size_.width();
    for (Index k = 0; k < block.outputs() && !products.x.empty(); ++k) {
      const ConstSpan x = products.x.subspan(k * width);
      size_.is_one() ? rows->multiply(scalars(x), count, scalars(block.of_output(k)))
                     : rows->multiply(x.data(), count, block.of_output(k).data());
    }
    body(block);
    for (Index k = 0; k < block.outputs() && !products.gradient.empty(); ++k) {
      const Span sums = products.gradient.subspan(k * width);
      size_.is_one() ? rows->add_transposed(scalars(block.of_output(k)), count, scalars(sums))
                     : rows->add_transposed(block.of_output(k).data(), count, sums.data());
    }
  }

  void add_gram(Index first, Index end, ConstSpan weights, Span gram,
                Precision /*precision*/) const override {
    add_squares(first, end, weights.data(), by_rows(gram, size_.columns).transposed());
  }

  void add_pooled_gram(Index first, Index end, const double* weights, Span gram,
                       Precision /*precision*/) const override {
    add_squares(first, end, weights,
                Matrix<double>{scalars(gram), size_.row_vectors() * kLanes, 1});
  }

  [[nodiscard]] RowCosts costs() const override {
    const double pairs = per_row_ * (per_row_ + 8);
    return {0, 5 * per_row_, 2 * pairs, 1.5 * pairs};
  }

 private:
  struct Rows {
    std::array<std::int32_t, kMostBlockRows + 1> starts{};
    std::vector<std::int32_t> columns;
    std::vector<double> values;

    template <class Number>
    void multiply(const Number* x, Index count, Number* scores) const {
      const std::int32_t* places = columns.data();
      const double* entries = values.data();
      for (Index r = 0, t = 0; r < count; ++r) {
        Number even{};
        Number odd{};
        const Index end = starts[r + 1];
        for (; t + 4 <= end; t += 4) {
          even += entries[t] * x[places[t]] + entries[t + 2] * x[places[t + 2]];
          odd += entries[t + 1] * x[places[t + 1]] + entries[t + 3] * x[places[t + 3]];
        }
        for (; t < end; ++t) even += entries[t] * x[places[t]];
        scores[r] = even + odd;
      }
    }

    template <class Number>
    void add_transposed(const Number* slopes, Index count, Number* sums) const {
      const std::int32_t* places = columns.data();
      const double* entries = values.data();
      for (Index r = 0; r < count; ++r) {
        const Number slope = slopes[r];
#pragma GCC unroll 8
        for (Index t = starts[r], end = starts[r + 1]; t < end; ++t)
          sums[places[t]] += entries[t] * slope;
      }
    }
  };

  [[gnu::always_inline]] void prefetch_after(const Rows* rows) const {
    if (++rows == blocks_.data() + blocks_.size()) return;
    for (size_t t = 0; t < rows->values.size(); t += 8) {
      __builtin_prefetch(rows->values.data() + t);
      __builtin_prefetch(rows->columns.data() + t);
    }
  }

  // Adds to the lower triangle. `first` is the first row of a block.
  template <class Number>
  void add_squares(Index first, Index end, const Number* weights, Matrix<Number> gram) const {
    for (; first < end; first += block_rows_) {
      const Rows& rows = blocks_[first / block_rows_];
      prefetch_after(&rows);
      const std::int32_t* places = rows.columns.data();
      const double* entries = rows.values.data();
      for (Index r = 0; r < std::min(block_rows_, end - first); ++r) {
        for (Index start = rows.starts[r], t = start; t < rows.starts[r + 1]; ++t) {
          const Number scaled = entries[t] * weights[first + r];
          const Matrix<Number> row = gram.from(places[t], 0);
          for (Index s = start; s <= t; ++s) row(0, places[s]) += entries[s] * scaled;
        }
      }
    }
  }

  Index block_rows_;
  double per_row_;  // An estimate of the entries in a row.
  std::vector<Rows> blocks_;
};

}  // namespace jaxerm
