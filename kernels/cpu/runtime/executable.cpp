#include "runtime/executable.h"

#include <omp.h>
#include <sched.h>
#include <time.h>

#include <algorithm>
#include <memory>

namespace atb {
namespace {

constexpr int64_t kPollMilliseconds = 50;
constexpr int kSpinsBeforeYield = 2000;

int64_t whole_lines(int64_t bytes) { return (bytes + 63) / 64 * 64; }

int64_t milliseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

// Waits are short when every thread has a core. When not, the thread we wait for needs ours.
void pause(int spins) {
  if (spins >= kSpinsBeforeYield) {
    sched_yield();
    return;
  }
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

}  // namespace

struct Executable::Progress {
  std::atomic<int64_t> claimed{0}, ended{0};
};

struct Executable::Call {
  std::span<const uintptr_t> buffers;
  Progress* progress;
  std::byte* workspace;
  bool (*interrupted)();
  std::optional<Failure> failure{};
  std::atomic<bool> stopped{false};
};

Executable::Executable(std::vector<Task> tasks, std::vector<Launch> launches, std::vector<Address> addresses,
                       int threads)
    : tasks_(std::move(tasks)), launches_(std::move(launches)), addresses_(std::move(addresses)) {
  for (size_t i = 0; i < launches_.size(); ++i) {
    const TilingHeader& header = tasks_.at(launches_[i].task).header();
    scratch_size_ = std::max(scratch_size_, whole_lines(header.scratch));
    workspace_size_ = std::max(workspace_size_, whole_lines(header.workspace));
    if (launches_[i].check_only) {
      stages_.push_back({i, Phase::kCheck, 1});
      continue;
    }
    if (header.blocks) stages_.push_back({i, Phase::kRun, header.blocks});
    if (header.finish_blocks) stages_.push_back({i, Phase::kFinish, header.finish_blocks});
    // All threads or one: OpenMP restarts threads whenever the size of the team changes.
    if (header.blocks > 1) threads_ = threads;
  }
  counters_size_ = whole_lines(stages_.size() * sizeof(Progress));
}

std::optional<Failure> Executable::run(std::span<const uintptr_t> buffers, std::byte* memory,
                                       bool (*interrupted)()) const {
  Call call{buffers, reinterpret_cast<Progress*>(memory), memory + counters_size_, interrupted};
  std::uninitialized_default_construct_n(call.progress, stages_.size());
  if (threads_ == 1) {
    work(call, 0);
  } else {
#pragma omp parallel num_threads(threads_)
    work(call, omp_get_thread_num());
  }
  return call.failure;
}

// Threads claim blocks, and wait for blocks rather than for one another: a thread that has lost its core
// holds up the rest only if it is inside a block.
void Executable::work(Call& call, int thread) const {
  int64_t next_poll = milliseconds() + kPollMilliseconds;
  for (size_t i = 0; i < stages_.size(); ++i) {
    const Stage& stage = stages_[i];
    Progress& progress = call.progress[i];
    int64_t previous = -1;
    for (int64_t block; (block = progress.claimed.fetch_add(1, std::memory_order_relaxed)) < stage.blocks;) {
      if (!call.stopped.load(std::memory_order_relaxed)) run_block(call, stage, block, previous, thread);
      previous = block;
      progress.ended.fetch_add(1, std::memory_order_release);
    }
    for (int spins = 0; progress.ended.load(std::memory_order_acquire) < stage.blocks;) {
      pause(spins = std::min(spins + 1, kSpinsBeforeYield));
    }
    if (thread == 0 && i + 1 < stages_.size() && !call.stopped && milliseconds() >= next_poll) {
      if (call.interrupted()) call.stopped = true;
      next_poll = milliseconds() + kPollMilliseconds;
    }
  }
}

void Executable::run_block(Call& call, const Stage& stage, int64_t block, int64_t previous, int thread) const {
  const Launch& launch = launches_[stage.launch];
  const Task& task = tasks_[launch.task];
  void* pointers[kMaxOperands];
  for (size_t i = 0; i < launch.operands.size(); ++i) {
    const auto [buffer, offset] = addresses_[launch.operands[i]];
    pointers[i] = reinterpret_cast<void*>((buffer == Address::kAbsolute ? 0 : call.buffers[buffer]) + offset);
  }
  std::byte* scratch = call.workspace + workspace_size_ + thread * scratch_size_;
  const Invocation invocation{task.tiling.data(), pointers, block, previous, scratch, call.workspace};
  if (stage.phase == Phase::kRun) {
    task.kernel->run(invocation);
  } else if (stage.phase == Phase::kFinish) {
    task.kernel->finish(invocation);
  } else if (const Fault fault = task.kernel->check(invocation)) {
    call.failure = Failure{stage.launch, fault};
    call.stopped = true;
  }
}

}  // namespace atb
