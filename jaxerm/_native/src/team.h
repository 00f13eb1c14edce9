// Threads that last for one call, so that a fork or a call from another thread finds no state.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "interface.h"

namespace jaxerm {

class Team {
 public:
  // The caller is one of the `size` threads. If the system refuses a thread, the others go on.
  explicit Team(Index size) {
    workers_.reserve(size);
    try {
      for (Index k = 1; k < size; ++k) keep_apart(workers_.emplace_back([this, k] { serve(k); }));
    } catch (const std::exception&) {
      return;
    }
  }
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team() {
    issued_ = kDismissed;
    issued_.notify_all();
    for (std::thread& worker : workers_) worker.join();
  }

  [[nodiscard]] Index size() const { return std::ssize(workers_) + 1; }

  // Calls task(0) to task(count - 1), in any order. An exception is thrown again here.
  void for_each(Index count, const std::function<void(Index)>& task) {
    if (count == 1 || workers_.empty()) {
      for (Index k = 0; k < count; ++k) task(k);
      return;
    }
    task_ = &task;
    is_taken_ = std::vector<std::atomic<bool>>(count);
    issued_ += count;
    issued_.notify_all();
    work(0);
    for (Index done = done_; done < issued_; done = done_) await_change(done_, done);
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  static constexpr Index kDismissed = -1;
  // A pass over X can be shorter than the time that a sleeping thread takes to wake.
  static constexpr std::chrono::microseconds kLongestSpin{500};

  // Linux may start a thread on its creator's core, and leave it there for longer than a call
  // takes.
  static void keep_apart([[maybe_unused]] std::thread& worker) {
#if defined(__linux__)
    cpu_set_t cores;
    const int own = sched_getcpu();
    if (own < 0 || sched_getaffinity(0, sizeof cores, &cores) != 0) return;
    CPU_CLR(own, &cores);
    if (CPU_COUNT(&cores) > 0) pthread_setaffinity_np(worker.native_handle(), sizeof cores, &cores);
#endif
  }

  static void await_change(const std::atomic<Index>& value, Index old) {
    const auto end = std::chrono::steady_clock::now() + kLongestSpin;
    while (value == old && std::chrono::steady_clock::now() < end) std::this_thread::yield();
    value.wait(old);
  }

  void serve(Index thread) {
    for (Index issued = issued_; issued != kDismissed; issued = issued_) {
      work(thread);
      await_change(issued_, issued);
    }
  }

  // Claims are numbered on from call to call, so a thread that comes late can make no stale one.
  // Each thread looks for its task from a place of its own, and so meets the data in its cache.
  void work(Index thread) {
    for (Index next = claimed_; next < issued_; next = claimed_) {
      if (!claimed_.compare_exchange_weak(next, next + 1)) continue;
      const Index count = std::ssize(is_taken_);
      Index k = thread * count / size();
      while (is_taken_[k] || is_taken_[k].exchange(true)) k = (k + 1) % count;
      try {
        (*task_)(k);
      } catch (...) {
        const std::scoped_lock lock(mutex_);
        error_ = std::current_exception();
      }
      ++done_;
      done_.notify_one();
    }
  }

  const std::function<void(Index)>* task_ = nullptr;
  std::vector<std::atomic<bool>> is_taken_;
  std::atomic<Index> issued_ = 0, claimed_ = 0, done_ = 0;
  std::mutex mutex_;
  std::exception_ptr error_;
  std::vector<std::thread> workers_;
};

}  // namespace jaxerm
