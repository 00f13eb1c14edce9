// An array of vectors that is not cleared when it is made, so that unused pages cost nothing.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <memory>

#include "floats.h"

namespace jaxerm {

template <class Entry>
class BufferOf {
 public:
  explicit BufferOf(Index size = 0) { resize(size); }

  // The contents may be lost.
  void resize(Index size) {
    size_ = size;
    if (size_ <= capacity_) return;
    data_.reset();
    capacity_ = 0;
    data_.reset(Allocator<Entry>::allocate(size_));
    capacity_ = size_;
#if defined(MADV_HUGEPAGE)
    // Faults on small pages would take longer than filling them does.
    void* start = data_.get();
    size_t bytes = size_ * sizeof(Entry);
    if (std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
      madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
    }
#endif
  }

  void assign(Index size, Entry value) {
    resize(size);
    std::fill_n(data_.get(), size, value);
  }

  Entry& operator[](Index i) { return data_[i]; }
  const Entry& operator[](Index i) const { return data_[i]; }
  [[nodiscard]] std::span<Entry> span() { return {data_.get(), size_}; }
  [[nodiscard]] std::span<const Entry> span() const { return {data_.get(), size_}; }

 private:
  static constexpr size_t kHugePage = size_t{1} << 21;

  struct Release {
    void operator()(Entry* data) const { Allocator<Entry>::deallocate(data, 0); }
  };

  std::unique_ptr<Entry[], Release> data_;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

using Buffer = BufferOf<Lanes>;
using SingleBuffer = BufferOf<Floats>;

}  // namespace jaxerm
