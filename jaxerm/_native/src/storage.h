// The rows of a design A = [X - centre, 1] or A = X, as a block of them is multiplied.
//
// The algorithms see one vector for each row and for each column, whatever the lanes stand for.
#pragma once

#include <functional>

#include "buffer.h"
#include "call.h"
#include "products.h"

namespace jaxerm {

enum class Layout {
  kOwnDesigns,    // Each lane is a member, with a small X of its own.
  kSharedDesign,  // Each lane is a member, and each entry of X is broadcast to them all.
  kOneMember,     // Each lane takes every kLanes-th row, and all lanes hold the same θ.
};

constexpr Index kMostBlockRows = 64;
// A sum in single precision takes at most so many blocks.
constexpr Index kMostSingleBlocks = 16;

struct Dimensions {
  Layout layout;
  Index real_rows, features, columns;

  [[nodiscard]] bool is_one() const { return layout == Layout::kOneMember; }
  [[nodiscard]] Index rows_per_vector() const { return is_one() ? kLanes : 1; }
  // How many vectors hold a row's entries side by side.
  [[nodiscard]] Index row_vectors() const { return ceil_divide(columns, kLanes); }
  [[nodiscard]] Index pairs() const { return ceil_divide(columns, 2); }
  // How many hold one output of x in a `Storage`. One member's entries lie side by side.
  [[nodiscard]] Index width() const { return is_one() ? row_vectors() : columns; }
};

// What the body of a pass is given.
struct Block {
  Index first, size;  // Of the rows.
  // By (output, row). It holds the scores Ax, and the body leaves in it what Aᵀ is to multiply.
  Span scores;
  Span sums;

  [[nodiscard]] Index outputs() const { return std::ssize(scores) / size; }
  [[nodiscard]] Span of_output(Index k) const { return scores.subspan(k * size, size); }
};

using Body = std::function<void(const Block&)>;

// The products of a pass. Either may be empty.
struct Products {
  ConstSpan x;
  Span gradient;
  bool absolute;
  Precision precision;
  Index end;  // Of the rows that add to this gradient.
};

// Where one thread keeps what it makes of a block, for the length of a pass.
struct Room {
  Buffer rows;
  SingleBuffer single_rows, x, scores, gradient;
  Index blocks = 0;  // How many the gradient has added up.
};

// The times of products with one row, in products of vectors.
struct RowCosts {
  double pass, each_output, gram, pooled_gram;
};

class Storage {
 public:
  explicit Storage(const Dimensions& dimensions) : size_(dimensions) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  virtual ~Storage() = default;

  // Adds Ax to the block's scores, calls the body, and adds Aᵀ times its result to the gradient.
  virtual void visit(const Block& block, const Products& products, const Body& body,
                     Room& room) const = 0;
  // Adds the rows from `first` to `end` to the upper triangle of each lane's Aᵀ diag(weights) A.
  virtual void add_gram(Index first, Index end, ConstSpan weights, Span gram,
                        Precision precision) const = 0;
  // Does so for rows of X with one weight each, to the lower triangle of a matrix of scalars.
  virtual void add_pooled_gram(Index first, Index end, const double* weights, Span gram,
                               Precision precision) const = 0;
  [[nodiscard]] virtual RowCosts costs() const = 0;

 protected:
  Dimensions size_;
};

}  // namespace jaxerm
