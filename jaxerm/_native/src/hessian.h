// The matrix Σᵢ Dᵢ ⊗ aᵢaᵢᵀ of one problem in each lane, where aᵢ is a row of A.
//
// Each row has a number q for each output. Dᵢ is diag(q), or diag(q) - qqᵀ/Σq for the softmax.
#pragma once

#include "problem.h"

namespace jaxerm {

// An upper triangular R, which stands for RᵀR.
class Triangle {
 public:
  void clear(Index size) {
    size_ = size;
    entries_.resize(size * size);
    for (Index j = 0; j < size; ++j) std::ranges::fill(row(j).subspan(j / 4 * 4), kZero);
  }

  [[nodiscard]] Index size() const { return size_; }
  Span row(Index j) { return entries_.span().subspan(j * size_, size_); }
  [[nodiscard]] ConstSpan row(Index j) const { return entries_.span().subspan(j * size_, size_); }
  [[nodiscard]] Factors entries() const { return by_rows(entries_.span(), size_); }

  // Adds BᵀB to RᵀR by Householder reflections. B is given by columns, and is overwritten.
  void absorb(Span B) {
    const Index count = std::ssize(B) / size_;
    for (Index j = 0; j < size_; ++j) {
      const ConstSpan v = B.subspan(j * count, count);
      const Lanes squares = dot(v, v);
      if (!any(squares != 0)) continue;
      const Span R = row(j);
      const Lanes length = sqrt(R[j] * R[j] + squares);
      const Lanes head = R[j] + length;
      // Past the rank, each column's remainder is the rounding of the one before, and underflows.
      const Lanes factor = length > 1e-140 ? 1 / (length * head) : kZero;
      R[j] = length;
      for (Index k = j + 1; k < size_; ++k) {
        const Span column = B.subspan(k * count, count);
        const Lanes share = (head * R[k] + dot(v, column)) * factor;
        R[k] = share * head - R[k];
        add_multiple(-share, v, column);
      }
    }
  }

  // Absorbs the rows of another triangle, whose entries on and above the diagonal are entry(j, k).
  template <class Entry>
  void absorb_rows(Index rows, Entry entry) {
    constexpr Index kAtOnce = 16;
    for (Index first = 0; first < rows; first += kAtOnce) {
      Vector B(size_ * kAtOnce);
      for (Index j = first; j < std::min(first + kAtOnce, rows); ++j) {
        for (Index k = 0; k < size_; ++k) B[k * kAtOnce + j - first] = entry(j, k);
      }
      absorb(B);
    }
  }

  [[nodiscard]] Lanes operator()(Index j, Index k) const { return j <= k ? row(j)[k] : kZero; }

 private:
  Index size_ = 0;
  Buffer entries_;
};

class Hessian {
 public:
  // With `intercepts_alone`, aᵢ is just the 1 of the intercept.
  Hessian(const Problem& problem, Index outputs, bool intercepts_alone = false)
      : problem_(problem),
        design_(problem.design()),
        outputs_(outputs),
        width_(intercepts_alone ? 1 : design_.columns()),
        size_(outputs * width_),
        intercepts_alone_(intercepts_alone) {}

  [[nodiscard]] Index size() const { return size_; }
  [[nodiscard]] Lanes operator()(Index j, Index k) const { return entries_[j * size_ + k]; }
  [[nodiscard]] ConstSpan row(Index j) const { return entries_.span().subspan(j * size_, size_); }
  [[nodiscard]] bool is_single() const { return precision_ == Precision::kSingle; }
  // A root of the matrix, or null if `form_root` has not followed the latest `form`.
  [[nodiscard]] const Triangle* root() const { return has_root_ ? &root_ : nullptr; }

  // q is given by (output, row).
  void form(ConstSpan q, Precision precision = Precision::kDouble) {
    clear(precision);
    const Index rows = design_.rows();
    if (!is_coupled()) {
      for (Index k = 0; k < outputs_; ++k) add(k, k, gram(q.subspan(k * rows, rows)), kOne);
      return;
    }
    // D is the sum over pairs of classes of qₖqₗ/Σq (eₖ - eₗ)(eₖ - eₗ)ᵀ, in which nothing cancels.
    Vector inverses(rows);
    Vector pair(rows);
    for (Index k = 0; k < outputs_; ++k) add_multiple(kOne, q.subspan(k * rows, rows), inverses);
    for (Lanes& total : inverses) total = ratio(kOne, total);
    for (Index k = 0; k < outputs_; ++k) {
      for (Index l = 0; l < k; ++l) {
        for (Index i = 0; i < rows; ++i) pair[i] = q[k * rows + i] * inverses[i] * q[l * rows + i];
        const Vector block = gram(pair);
        for (const Index a : {k, l}) {
          for (const Index b : {k, l}) add(a, b, block, a == b ? kOne : -kOne);
        }
      }
    }
  }

  // Takes for each output a multiple of the matrix of the members' mean q. X must be shared.
  void form_pooled(ConstSpan q, ConstSpan sums, Precision precision) {
    clear(precision);
    for (Index k = 0; k < outputs_; ++k) {
      const Vector mean =
          design_.pooled_gram(q.subspan(k * design_.rows(), design_.rows()), precision);
      add(k, k, design_.spread(mean), ratio(sums[k], broadcast(sum_of_lanes(sums[k]) / kLanes)));
    }
  }

  // Finds a root by QR. That keeps directions of which the matrix itself holds only rounding.
  void form_root(ConstSpan q) {
    root_.clear(size_);
    design_.for_entries([&](const Block& block) {
      Vector B(size_ * block.size);
      for (Index k = 0; k < outputs_; ++k) {
        for (Index r = 0; r < block.size; ++r) {
          const auto own = [&](Index l) { return q[problem_.place(l, block.first + r)]; };
          Lanes others = kZero;
          for (Index l = 0; l < outputs_; ++l) others += l == k ? kZero : own(l);
          const Lanes root = sqrt(own(k));
          for (Index l = 0; l < outputs_; ++l) {  // This is row k of a root of D.
            Lanes factor = l == k ? root : kZero;
            if (is_coupled()) factor = root * ratio(l == k ? others : -own(l), others + own(k));
            for (Index j = 0; j < width_; ++j) {
              B[(l * width_ + j) * block.size + r] =
                  factor > 0 || factor < 0 ? factor * block.of_output(j)[r] : kZero;
            }
          }
        }
        root_.absorb(B);
      }
    });
    has_root_ = true;
    if (design_.layout() != Layout::kOneMember) return;
    Triangle whole;
    whole.clear(size_);
    for (Index lane = 0; lane < kLanes; ++lane) {
      whole.absorb_rows(size_, [&](Index j, Index k) { return broadcast(root_(j, k)[lane]); });
    }
    root_ = std::move(whole);
  }

 private:
  [[nodiscard]] bool is_coupled() const { return outputs_ > 1 && problem_.loss().is_softmax(); }

  void clear(Precision precision) {
    precision_ = precision;
    entries_.resize(size_ * size_);
    std::ranges::fill(entries_.span(), kZero);
    has_root_ = false;
  }

  [[nodiscard]] Vector gram(ConstSpan weights) const {
    if (!intercepts_alone_) return design_.gram(weights, precision_);
    return design_.pass({.sums = 1}, [&](const Block& block) {
      Lanes total = kZero;
      for (const Lanes weight : weights.subspan(block.first, block.size)) total += weight;
      block.sums[0] += total;
    });
  }

  // Adds a multiple of a symmetric block, of which the upper triangle is given.
  void add(Index a, Index b, ConstSpan block, Lanes factor) {
    const Matrix<Lanes> own = by_rows(entries_.span(), size_).from(a * width_, b * width_);
    for (Index j = 0; j < width_; ++j) {
      for (Index k = j; k < width_; ++k) own(k, j) = own(j, k) += factor * block[j * width_ + k];
    }
  }

  const Problem& problem_;
  const Design& design_;
  Index outputs_, width_, size_;
  bool intercepts_alone_;
  Buffer entries_;
  Triangle root_;
  bool has_root_ = false;
  Precision precision_ = Precision::kDouble;
};

}  // namespace jaxerm
