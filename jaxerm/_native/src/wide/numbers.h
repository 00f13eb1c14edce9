// An array of doubles that can also be read as whole vectors, since zeros fill up the last one.
#pragma once

#include "../lanes.h"

namespace jaxerm::wide {

class Numbers {
 public:
  explicit Numbers(Index size = 0) : lanes_(ceil_divide(size, kLanes)) {}

  double& operator[](Index i) { return data()[i]; }
  double operator[](Index i) const { return data()[i]; }
  [[nodiscard]] double* data() { return scalars(lanes()); }
  [[nodiscard]] const double* data() const { return scalars(lanes()); }
  [[nodiscard]] Span lanes() { return lanes_; }
  [[nodiscard]] ConstSpan lanes() const { return lanes_; }

  // New entries are zero.
  void grow(Index size) { lanes_.resize(ceil_divide(size, kLanes)); }
  void clear() { std::fill(lanes_.begin(), lanes_.end(), kZero); }
  void add(double factor, const Numbers& other) {
    add_multiple(broadcast(factor), other.lanes(), lanes());
  }
  [[nodiscard]] double dot(const Numbers& other) const {
    return sum_of_lanes(jaxerm::dot(lanes(), other.lanes()));
  }

 private:
  Vector lanes_;
};

}  // namespace jaxerm::wide
