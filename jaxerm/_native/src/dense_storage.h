// One dense X, read where the caller has it. Each pass converts a block that fits the cache.
#pragma once

#include "dense_block.h"

namespace jaxerm {

// Converts rows of X to those of A, with their entries side by side in Lanes or Floats.
template <class Register>
class RowReader {
 public:
  static constexpr bool kIsSingle = std::is_same_v<Register, Floats>;
  using Scalar = std::conditional_t<kIsSingle, float, double>;
  static constexpr Index kWidth = sizeof(Register) / sizeof(Scalar);

  // The entries of the centre are entries of X.
  RowReader(const Dimensions& size, const Table& X, ConstSpan centre)
      : size_(size),
        X_(X),
        vectors_(ceil_divide(size.columns, kWidth)),
        stride_(vectors_ | 1),  // An even one would crowd the rows into few sets of the cache.
        centre_(vectors_ * kWidth),
        rounded_centre_(vectors_ * kWidth) {
    for (Index j = 0; j < size.features; ++j) {
      rounded_centre_[j] = static_cast<float>(centre_[j] = centre[j][0]);
    }
    for (Index j = size.features / kWidth * kWidth; j < size.columns; ++j) {
      auto& marks = j < size.features ? features_ : ones_;
      marks[j % kWidth] = 1;
    }
  }

  [[nodiscard]] Index vectors() const { return vectors_; }

  // Rows past the end are zero.
  Matrix<Register> read(Index first, Index count, BufferOf<Register>& room) const {
    room.resize(count * stride_);
    const Index real = std::min(count, size_.real_rows - first);
    X_.is_double ? convert<double>(first, real, &room[0]) : convert<float>(first, real, &room[0]);
    std::ranges::fill(room.span().subspan(real * stride_), Register{});
    return {&room[0], stride_, 1};
  }

  template <class Entry = Scalar>
  static Matrix<const Entry> as_scalars(Matrix<Register> rows) {
    constexpr Index kEach = sizeof(Register) / sizeof(Entry);
    return {static_cast<const Entry*>(static_cast<void*>(rows.data)), rows.row_stride * kEach, 1};
  }

  // Adds rows with one weight each to the lower triangle of their Gram matrix.
  void add_gram(Index first, Index end, const double* weights, Matrix<Register> gram) const {
    for (BufferOf<Register> room; first < end; first += kMostBlockRows) {
      const Index count = std::min(kMostBlockRows, end - first);
      const Matrix<Register> A = read(first, count, room);
      Index depth = 0;
      for (Index r = 0; r < count; ++r) {
        if (weights[first + r] <= (kIsSingle ? kLeastSingle : 0)) continue;
        const auto root = static_cast<Scalar>(std::sqrt(weights[first + r]));
        for (Index v = 0; v < vectors_; ++v) A(depth, v) = root * A(r, v);
        ++depth;
      }
      for (Index v = 0; v < vectors_; v += kBand) {
        add_product(as_scalars(A).from(0, v * kWidth).transposed(), A.from(0, v).as_const(),
                    gram.from(v * kWidth, v),
                    {size_.columns - v * kWidth, depth, std::min(kBand, vectors_ - v)});
      }
    }
  }

  static constexpr Index kBand = 3;

 private:
  static constexpr Index kBytesAhead = 4096;

  template <class Entry>
  static Register centred(const Entry* entries, const Entry* centre) {
    if constexpr (!kIsSingle) {
      return load(entries) - load(centre);
    } else if constexpr (std::is_same_v<Entry, float>) {
      return load_floats(entries) - load_floats(centre);
    } else {
      return joined(load(entries) - load(centre), load(entries + kLanes) - load(centre + kLanes));
    }
  }

  template <class Entry>
  void convert(Index first, Index count, Register* rows) const {
    const Index features = size_.features;
    const Index whole = features / kWidth;
    const Index stride = stride_;
    const Entry* centre = std::get<const Entry*>(std::pair(centre_.data(), rounded_centre_.data()));
    const Entry* X = X_.entries<Entry>() + first * features;
    const Entry* end = X_.entries<Entry>() + size_.real_rows * features;
    for (Index r = 0; r < count; ++r, X += features, rows += stride) {
      const Entry* ahead = X + std::min<Index>(kBytesAhead / sizeof(Entry), end - X - features);
#pragma GCC unroll 4
      for (Index v = 0; v < whole; ++v) {
        __builtin_prefetch(ahead + v * kWidth);
        rows[v] = centred(X + v * kWidth, centre + v * kWidth);
      }
      if (whole == vectors_) continue;
      const Entry* tail = X + whole * kWidth;
      std::array<Entry, kWidth> last;
      if (end - tail < kWidth) {
        last.fill(0);
        std::copy(tail, end, last.begin());
        tail = last.data();
      }
      rows[whole] = features_ > 0 ? centred(tail, centre + whole * kWidth) : ones_;
    }
  }

  Dimensions size_;
  Table X_;
  Index vectors_, stride_;  // Of a converted row.
  std::vector<double> centre_;
  std::vector<float> rounded_centre_;
  Register features_{}, ones_{};  // These mark the features and the intercept in a row's tail.
};

class DenseStorage final : public Storage {
 public:
  using Double = RowReader<Lanes>;
  using Single = RowReader<Floats>;

  DenseStorage(const Dimensions& dimensions, const Table& X, ConstSpan centre)
      : Storage(dimensions), double_(dimensions, X, centre), single_(dimensions, X, centre) {}

  [[nodiscard]] const Double& reader() const { return double_; }

  void visit(const Block& block, const Products& products, const Body& body,
             Room& room) const override {
    if (products.precision == Precision::kSingle) {
      return visit_pairs(pairs(block.first, block.size, room.single_rows), size_.columns, block,
                         products, body, room);
    }
    const Index count = block.size * size_.rows_per_vector();
    const Index vectors = double_.vectors();
    const Matrix<Lanes> A = double_.read(block.first * size_.rows_per_vector(), count, room.rows);
    for (Index r = 0; r < count && products.absolute; ++r) {
      for (Index v = 0; v < vectors; ++v) A(r, v) = abs(A(r, v));
    }
    if (!size_.is_one()) {
      return visit_dense(Double::as_scalars(A), size_.columns, block, products, body);
    }
    if (!products.x.empty()) multiply_rows(A.as_const(), products.x, block);
    body(block);
    if (products.gradient.empty()) return;
    add_product(Double::as_scalars(by_rows(block.scores, block.size)), A.as_const(),
                by_rows(products.gradient, vectors), {block.outputs(), count, vectors});
  }

  void add_gram(Index first, Index end, ConstSpan weights, Span gram,
                Precision precision) const override {
    const auto for_blocks = [&](auto add) {
      for (Room room; first < end; first += kMostBlockRows) {
        add(weights.subspan(first, std::min(kMostBlockRows, end - first)), room);
      }
    };
    if (precision == Precision::kSingle) {
      PairedGram sums(size_.columns);
      for_blocks([&](ConstSpan own, Room& room) {
        sums.add(pairs(first, std::ssize(own), room.single_rows), own);
      });
      return sums.add_to(gram);
    }
    for_blocks([&](ConstSpan own, Room& room) {
      add_dense_gram(Double::as_scalars(double_.read(first, std::ssize(own), room.rows)),
                     size_.columns, own, gram);
    });
  }

  void add_pooled_gram(Index first, Index end, const double* weights, Span gram,
                       Precision precision) const override {
    const Matrix<Lanes> whole = by_rows(gram, double_.vectors());
    if (precision == Precision::kDouble) return double_.add_gram(first, end, weights, whole);
    SingleBuffer room;
    room.assign(size_.columns * single_.vectors(), Floats{});
    const Matrix<Floats> sums{&room[0], single_.vectors(), 1};
    single_.add_gram(first, end, weights, sums);
    for (Index j = 0; j < size_.columns; ++j) {
      for (Index v = 0; v <= j / kLanes; ++v) whole(j, v) += halves(sums(j, v / 2))[v % 2];
    }
  }

  [[nodiscard]] RowCosts costs() const override {
    const auto columns = static_cast<double>(size_.columns);
    const auto vectors = static_cast<double>(double_.vectors());
    return {3 * vectors, 2 * static_cast<double>(size_.width()),
            columns * (columns + 2 * kGramBand) / 2, (vectors + Double::kBand) * (columns / 2 + 4)};
  }

 private:
  Matrix<const Pair> pairs(Index first, Index count, SingleBuffer& room) const {
    return Single::as_scalars<Pair>(single_.read(first, count, room));
  }

  // Gives each lane the score of a row of its own.
  void multiply_rows(Factors A, ConstSpan x, const Block& block) const {
    constexpr Index kAtOnce = 12;
    const Index vectors = double_.vectors();
    std::array<Square, kAtOnce> products;
    for (Index first = 0; first < block.outputs(); first += kAtOnce) {
      const Index count = std::min(kAtOnce, block.outputs() - first);
      for (Index r = 0; r < block.size; ++r) {
        for (Index k = 0; k < count; ++k) products[k].fill(kZero);
        add_product(A.from(r * kLanes, 0), by_rows(x, vectors).from(first, 0).transposed(),
                    Matrix<Lanes>{products[0].data(), 1, kLanes}, {kLanes, vectors, count});
        for (Index k = 0; k < count; ++k) block.of_output(first + k)[r] = row_sums(products[k]);
      }
    }
  }

  Double double_;
  Single single_;
};

}  // namespace jaxerm
