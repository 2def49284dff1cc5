// What threads share to divide the blocks of a stage. Each word that they write has a cache line of its own.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdint>

namespace atb {

// Opens once, when a stage may begin.
class alignas(64) Gate {
 public:
  bool is_open() const { return state_.load(std::memory_order_acquire) == kOpen; }

  void open() {
    if (state_.exchange(kOpen, std::memory_order_release) == kAwaited) futex(FUTEX_WAKE_PRIVATE, INT_MAX);
  }

  // Waits are short when every thread has a core. When not, the thread that we wait for needs ours.
  void wait() {
    for (int spins = 0; spins < kSpins && !is_open(); ++spins) relax();
    while (!is_open()) {
      int closed = kClosed;
      state_.compare_exchange_strong(closed, kAwaited, std::memory_order_relaxed);
      futex(FUTEX_WAIT_PRIVATE, kAwaited);
    }
  }

 private:
  static constexpr int kClosed = 0, kAwaited = 1, kOpen = 2;

#if defined(__x86_64__)
  static constexpr int kSpins = 10'000;  // some tenths of a millisecond
  static void relax() { __builtin_ia32_pause(); }
#else
  static constexpr int kSpins = 20'000;
  static void relax() { asm volatile("isb"); }  // `yield` takes no time on most cores
#endif

  void futex(int operation, int value) { syscall(SYS_futex, &state_, operation, value, nullptr, nullptr, 0); }

  std::atomic<int> state_{kClosed};
};

// Hands out one thread's share of each stage, to that thread or to one that has ended its own. Blocks are numbered
// through all the stages, so nothing is reset between them, and a thread that comes late finds nothing.
class alignas(64) Cursor {
 public:
  // The next free number within [begin, end), or -1.
  int64_t claim(int64_t begin, int64_t end) {
    for (int64_t seen = next_.load(std::memory_order_relaxed); seen < end;) {
      const int64_t number = std::max(seen, begin);
      if (next_.compare_exchange_weak(seen, number + 1, std::memory_order_relaxed)) return number;
    }
    return -1;
  }

 private:
  std::atomic<int64_t> next_{0};
};

// Counts what has ended.
class alignas(64) Tally {
 public:
  // True for the one addition that completes the total. The count then starts again.
  bool completes(int64_t more, int64_t total) {
    if (more == total) return true;
    if (count_.fetch_add(more, std::memory_order_acq_rel) + more < total) return false;
    count_.store(0, std::memory_order_relaxed);
    return true;
  }

 private:
  std::atomic<int64_t> count_{0};
};

}  // namespace atb
