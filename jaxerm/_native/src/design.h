// A design A = [X - centre, 1] or A = X, and the passes over its rows, which threads divide.
#pragma once

#include "own_storage.h"
#include "sparse_storage.h"
#include "team.h"

namespace jaxerm {

struct Pass {
  ConstSpan x = {};    // By (output, column). Without it the scores are zero.
  Span gradient = {};  // Where to put the product with Aᵀ, if that is wanted.
  Index outputs = 1;
  Index sums = 0;         // How many totals the body keeps. They start from zero.
  Index maxima = 0;       // The first so many of them are maxima.
  bool absolute = false;  // Whether to use |A|.
  Precision precision = Precision::kDouble;  // Of the products. See `has_single_passes`.
};

// Returns the median of a few evenly spaced values that are not NaN, if there are any.
inline double median_of_few(Index count, double otherwise,
                            const std::function<double(Index)>& value) {
  constexpr Index kFew = 33;
  std::vector<double> few;
  for (Index i = 0; i < count; ++i) {
    const double found = value(i);
    if (std::isnan(found)) continue;
    few.push_back(found);
    i += count / kFew;
  }
  std::ranges::sort(few);
  return few.empty() ? otherwise : few[(few.size() - 1) / 2];
}

class Design {
 public:
  // A design that is never loaded still serves passes that read no entry, whatever its `features`.
  Design(const Call& call, Layout layout, Team& team, Index features)
      : call_(call),
        team_(team),
        size_{layout, call.rows(), features, features + call.settings().has_intercept},
        rows_(ceil_divide(call.rows(), size_.rows_per_vector())),
        centre_(size_.columns) {
    const Index row_bytes = 8 * size_.columns * (layout == Layout::kOwnDesigns ? kLanes : 1);
    const Index fitting = std::clamp(kBlockBytes / row_bytes / 8 * 8, Index{32}, kMostBlockRows);
    block_rows_ = fitting / size_.rows_per_vector();
  }

  void load(const Members& members) {
    const Tables X = call_.of(kX, members);
    const CentralRows central = central_rows(members);
    const bool is_same = X.each[0].data == X_.each[0].data && central == central_;
    if (layout() != Layout::kOwnDesigns && is_same) return;
    X_ = X;
    central_ = central;
    for (Index j = 0; j < features() && has_intercept(); ++j) centre_[j] = ninther(j);
    if (layout() == Layout::kOwnDesigns) {
      if (!storage_) storage_ = std::make_unique<OwnStorage>(size_);
      norms_ = static_cast<OwnStorage&>(*storage_).load(X_, centre_);
    } else {
      load_shared();
    }
    // The constant covers squares that underflow.
    for (Lanes& norm : norms_) norm = sqrt(norm) + 1e-150;
    has_singles_ = !is_sparse_ && std::ranges::none_of(norms_, [](Lanes norm) {
      return any(~(norm < kSingleRange) | ((norm < 1 / kSingleRange) & (norm > 1e-150)));
    });
  }

  [[nodiscard]] const Call& call() const { return call_; }
  [[nodiscard]] Team& team() const { return team_; }
  [[nodiscard]] Layout layout() const { return size_.layout; }
  [[nodiscard]] Index features() const { return size_.features; }
  // The features, and then any intercept.
  [[nodiscard]] Index columns() const { return size_.columns; }
  [[nodiscard]] bool has_intercept() const { return columns() > features(); }
  [[nodiscard]] Index row_vectors() const { return size_.row_vectors(); }
  // The rows that algorithms see. For one member, the last may have lanes of zeros.
  [[nodiscard]] Index rows() const { return rows_; }
  [[nodiscard]] const Vector& centre() const { return centre_; }
  // The Euclidean norm of each column of A.
  [[nodiscard]] const Vector& norms() const { return norms_; }

  // Whether Gram matrices, and whether passes, can be made in single precision.
  [[nodiscard]] bool has_single_grams() const { return has_singles_; }
  [[nodiscard]] bool has_single_passes() const { return has_singles_ && !size_.is_one(); }

  // Marks the members whose entries of X are all finite.
  [[nodiscard]] Mask is_finite() const {
    Mask sound = kAll;
    if (!any(~jaxerm::is_finite(dot(norms_, norms_)))) return sound;
    for (Index i = 0; i < call_.rows(); ++i) {
      for (Index j = 0; j < features(); ++j) sound &= jaxerm::is_finite(X_(i, j));
    }
    return sound;
  }

  // Returns for each column the median size of a few of its nonzero entries, once it is centred.
  [[nodiscard]] Vector typical_sizes() const {
    Vector sizes(columns());
    for (Index j = 0; j < columns(); ++j) {
      sizes[j] = j == features() ? kOne : by_lane([&](Index lane) {
        if (lane > 0 && layout() != Layout::kOwnDesigns) return 0.0;
        const auto entry = [&](Index i) { return X_.each[lane](i, j); };
        const double middle = has_intercept() ? median_of_few(call_.rows(), 0, entry) : 0;
        return median_of_few(call_.rows(), 1, [&](Index i) {
          const double size = std::abs(entry(i) - middle);
          return size > 0 ? size : NAN;
        });
      });
      if (layout() != Layout::kOwnDesigns) sizes[j] = broadcast(sizes[j][0]);
    }
    return sizes;
  }

  // Returns how many times larger each row is than one of typical entries, and at least 1.
  [[nodiscard]] Vector row_sizes() const {
    Vector units = typical_sizes();
    for (Lanes& unit : units) unit = 1 / (unit * static_cast<double>(columns()));
    Vector sizes(rows_);
    pass({.x = units, .absolute = true}, [&](const Block& block) {
      for (Index r = 0; r < block.size; ++r) sizes[block.first + r] = max(block.scores[r], kOne);
    });
    return sizes;
  }

  // Calls the body on all blocks of rows, and returns each member's totals.
  // Their parts are combined in an order that depends on the shapes alone.
  Vector pass(Pass pass, const Body& body) const {
    if (std::ranges::none_of(pass.x, [](Lanes entry) { return any(entry != 0); })) pass.x = {};
    const bool reads = !pass.x.empty() || !pass.gradient.empty();
    const Index width = pass.gradient.empty() ? 0 : size_.width();
    const Vector packed_x = size_.is_one() ? packed(pass.x) : Vector();
    const auto part = [&](Index first, Index end, Span sums) {
      const Products products{size_.is_one() ? packed_x : pass.x, sums.subspan(pass.sums),
                              pass.absolute, pass.precision, end};
      Buffer scores(pass.outputs * block_rows_);
      for (Room room; first < end; first += block_rows_) {
        const Index size = std::min(block_rows_, end - first);
        const Block block{first, size, scores.span().first(pass.outputs * size),
                          sums.first(pass.sums)};
        std::ranges::fill(block.scores, kZero);
        reads ? storage_->visit(block, products, body, room) : body(block);
      }
    };
    const Index products = pass.outputs * (kRowCost + (reads ? columns() : 0));
    Vector totals = in_parts(parts(products), pass.sums + pass.outputs * width, pass.maxima, part);
    for (Index k = 0; k < pass.outputs && width > 0; ++k) {
      const ConstSpan own = ConstSpan(totals).subspan(pass.sums + k * width, width);
      for (Index j = 0; j < columns(); ++j) {
        pass.gradient[k * columns() + j] = size_.is_one() ? broadcast(scalars(own)[j]) : own[j];
      }
    }
    totals.resize(pass.sums);
    for (Index k = 0; k < pass.sums && size_.is_one(); ++k) {
      totals[k] = broadcast(k < pass.maxima ? largest_lane(totals[k]) : sum_of_lanes(totals[k]));
    }
    return totals;
  }

  // Returns each member's Aᵀ diag(weights) A, by rows. Only the upper triangle is set.
  [[nodiscard]] Vector gram(ConstSpan weights, Precision precision) const {
    if (size_.is_one()) return spread(pooled_gram(weights, precision));
    return in_parts(gram_parts(columns()), columns() * columns(), 0,
                    [&](Index first, Index end, Span sums) {
                      storage_->add_gram(first, end, weights, sums, precision);
                    });
  }

  // Does as `gram` with the members' mean weights, in 1/kLanes of the time. X must be shared.
  // Row j has `row_vectors()` vectors, whose lanes are its entries. The lower triangle is set.
  [[nodiscard]] Vector pooled_gram(ConstSpan weights, Precision precision) const {
    std::vector<double> means(size_.is_one() ? 0 : rows_);
    const auto part = [&](Index first, Index end, Span sums) {
      for (Index i = first; i < end && !size_.is_one(); ++i)
        means[i] = sum_of_lanes(weights[i]) / kLanes;
      storage_->add_pooled_gram(first * size_.rows_per_vector(),
                                std::min(end * size_.rows_per_vector(), call_.rows()),
                                size_.is_one() ? scalars(weights) : means.data(), sums, precision);
    };
    return in_parts(gram_parts(row_vectors()), columns() * row_vectors(), 0, part);
  }

  // Turns a result of `pooled_gram` into the form of `gram`.
  [[nodiscard]] Vector spread(ConstSpan pooled) const {
    Vector gram(columns() * columns());
    for (Index j = 0; j < columns(); ++j) {
      for (Index k = j; k < columns(); ++k) {
        gram[j * columns() + k] = broadcast(scalars(pooled)[k * row_vectors() * kLanes + j]);
      }
    }
    return gram;
  }

  // Calls the body on each block in turn, with column j of A in place of the scores of output j.
  void for_entries(const Body& body) const {
    Vector identity(columns() * columns());
    for (Index j = 0; j < columns(); ++j) identity[j * columns() + j] = kOne;
    if (size_.is_one()) identity = packed(identity);
    Room room;
    for (Index first = 0; first < rows_; first += block_rows_) {
      call_.stop_if_interrupted();
      const Index size = std::min(block_rows_, rows_ - first);
      Vector entries(columns() * size);
      storage_->visit({first, size, entries, {}}, {identity, {}, false, Precision::kDouble, rows_},
                      body, room);
    }
  }

  // The times of a pass, of `pooled_gram` and of `gram`, in products of vectors.
  [[nodiscard]] double pass_cost(Index outputs) const {
    const RowCosts each = storage_->costs();
    const double loss = 4.0 * kRowCost / static_cast<double>(size_.rows_per_vector());
    return static_cast<double>(call_.rows()) *
           (each.pass + static_cast<double>(outputs) * (each.each_output + loss));
  }
  [[nodiscard]] double pooled_cost() const {
    return static_cast<double>(call_.rows()) * storage_->costs().pooled_gram;
  }
  [[nodiscard]] double gram_cost() const {
    return size_.is_one() ? pooled_cost() : static_cast<double>(rows_) * storage_->costs().gram;
  }

  // Bounds the errors of a pass in single precision, relative to the sum of the terms' sizes: that
  // of a score, and that of an entry of the gradient.
  [[nodiscard]] double single_score_error() const {
    return static_cast<double>(size_.pairs() + 3) * kSingleEpsilon / 2;
  }
  [[nodiscard]] double single_sum_error() const {
    return static_cast<double>(block_rows_ + kMostSingleBlocks + 3) * kSingleEpsilon / 2;
  }

  // Bounds the Euclidean norm of the change in the scores that a step of these sizes makes.
  [[nodiscard]] Lanes score_norm(ConstSpan step) const {
    Lanes total = kZero;
    for (Index first = 0; first < std::ssize(step); first += columns()) {
      for (Index j = 0; j < columns(); ++j) total += norms_[j] * abs(step[first + j]);
    }
    return total;
  }

  // Bounds the error of a sum over the rows, relative to the sum of its terms' sizes. A body must
  // add up its block's terms by themselves, before it adds them to a total.
  [[nodiscard]] double sum_error() const {
    const Index rows = call_.rows() / std::min(parts(kRowCost), gram_parts(columns()));
    const Index longest = rows / (is_sparse_ ? 1 : 16) + 2 * kMostBlockRows + kMostParts;
    const Index additions = std::min(longest, call_.rows()) + kLanes;
    return static_cast<double>(additions) * kEpsilon / 2;
  }

 private:
  static constexpr Index kBlockBytes = 28 << 10;
  static constexpr Index kMostParts = 32;
  // Of the columns' norms, within which float32 loses next to nothing to underflow.
  static constexpr double kSingleRange = 0x1p30;
  static constexpr Index kProductsPerPart = Index{1} << 15;
  static constexpr Index kRowsPerPart = 1024;  // Each part has totals to clear and to add up.
  static constexpr Index kRowCost = 16;        // Of any body, in products.
  // A large design is stored as sparse if at most this share of its entries are not zero.
  static constexpr double kSparseShare = 0.15;
  static constexpr Index kLeastSparseEntries = Index{1} << 16;

  // Into how many parts the threads divide a pass that takes so many products for each row.
  [[nodiscard]] Index parts(Index products) const {
    const Index work = (size_.is_one() ? 2 : 1) * rows_ * products;
    const Index most = std::clamp(call_.rows() / kRowsPerPart, Index{4}, kMostParts);
    return static_cast<Index>(
        std::bit_floor<size_t>(std::clamp(work / kProductsPerPart, Index{1}, most)));
  }

  // Each part has a matrix of its own, of `width` vectors in a row, to clear and to add up.
  [[nodiscard]] Index gram_parts(Index width) const {
    const Index affordable =
        std::clamp((Index{1} << 19) / (columns() * width), Index{2}, Index{16});
    return static_cast<Index>(
        std::bit_floor<size_t>(std::clamp(call_.rows() / kRowsPerPart, Index{1}, affordable)));
  }

  template <class Part>
  Vector in_parts(Index parts, Index count, Index maxima, const Part& part) const {
    call_.stop_if_interrupted();
    const Index blocks = ceil_divide(rows_, block_rows_);
    std::vector<Vector> totals(parts = std::min(parts, blocks));
    team_.for_each(parts, [&](Index k) {
      totals[k].resize(count);
      const Index end = std::min((k + 1) * blocks / parts * block_rows_, rows_);
      part(k * blocks / parts * block_rows_, end, totals[k]);
    });
    for (Index k = 1; k < parts; ++k) {
      for (Index j = 0; j < maxima; ++j) totals[0][j] = max(totals[0][j], totals[k][j]);
      for (Index j = maxima; j < count; ++j) totals[0][j] += totals[k][j];
    }
    return std::move(totals[0]);
  }

  // The nine rows of each lane from which the centre is taken.
  using CentralRows = std::array<std::array<Index, 9>, kLanes>;

  // Spaces the rows evenly. Where a member has the design to itself, they are rows that it counts,
  // since the centre affects which of several minimisers is found.
  [[nodiscard]] CentralRows central_rows(const Members& members) const {
    const Tables weights = call_.of(kWeights, members, 1);
    const Index n = call_.rows();
    CentralRows rows{};
    for (Index lane = 0; lane < kLanes && has_intercept(); ++lane) {
      for (Index k = 0; k < 9; ++k) {
        const Index first = (2 * k + 1) * n / 18;
        Index i = first;
        while (layout() != Layout::kSharedDesign && i < first + n &&
               weights.each[lane](0, i % n) == 0) {
          ++i;
        }
        rows[lane][k] = i % n;
      }
    }
    return rows;
  }

  // Tukey's median of three medians. A mean would let one huge entry round the others away.
  [[nodiscard]] Lanes ninther(Index j) const {
    const auto median = [](auto at) {
      return max(min(at(0), at(1)), min(max(at(0), at(1)), at(2)));
    };
    return median([&](Index a) {
      return median([&](Index b) {
        return by_lane([&](Index lane) { return X_.each[lane](central_[lane][3 * b + a], j); });
      });
    });
  }

  // Lays the first lane of each output's entries side by side.
  [[nodiscard]] Vector packed(ConstSpan x) const {
    Vector result(x.size() / columns() * row_vectors());
    for (Index k = 0; k < std::ssize(x) / columns(); ++k) {
      double* own = scalars(Span(result).subspan(k * row_vectors()));
      for (Index j = 0; j < columns(); ++j) own[j] = x[k * columns() + j][0];
    }
    return result;
  }

  // Chooses the storage from a few rows, and adds up the squares of each column.
  void load_shared() {
    auto dense = std::make_unique<DenseStorage>(size_, X_.each[0], centre_);
    const Index block = block_rows_ * size_.rows_per_vector();
    std::unique_ptr<SparseStorage> sparse;
    if (call_.rows() * columns() >= kLeastSparseEntries) {
      Buffer room;
      const double per_row = median_of_few(call_.rows(), 0, [&](Index i) {
        const double* row = scalars(ConstSpan(dense->reader().read(i, 1, room).data, 1));
        return static_cast<double>(columns() - std::count(row, row + columns(), 0.0));
      });
      if (per_row <= kSparseShare * static_cast<double>(columns())) {
        sparse = std::make_unique<SparseStorage>(size_, block, per_row);
      }
    }
    const Vector sums =
        in_parts(parts(columns()), row_vectors(), 0, [&](Index first, Index end, Span own) {
          for (Buffer room; first < end; first += block_rows_) {
            const Matrix<Lanes> A =
                dense->reader().read(first * size_.rows_per_vector(), block, room);
            for (Index r = 0; r < block; ++r) {
              for (Index v = 0; v < std::ssize(own); ++v) own[v] += A(r, v) * A(r, v);
            }
            if (sparse) sparse->load(first * size_.rows_per_vector(), A);
          }
        });
    norms_.resize(columns());
    for (Index j = 0; j < columns(); ++j) norms_[j] = broadcast(scalars(sums)[j]);
    is_sparse_ = sparse != nullptr;
    storage_ = sparse ? std::unique_ptr<Storage>(std::move(sparse)) : std::move(dense);
  }

  const Call& call_;
  Team& team_;
  Dimensions size_;
  Index rows_, block_rows_;
  Tables X_{};
  CentralRows central_{};
  std::unique_ptr<Storage> storage_;
  bool is_sparse_ = false, has_singles_ = false;
  Vector centre_, norms_;
};

}  // namespace jaxerm
