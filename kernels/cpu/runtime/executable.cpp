#include "runtime/executable.h"

#include <omp.h>
#include <time.h>

#include <algorithm>
#include <memory>

#include "runtime/team.h"

namespace atb {
namespace {

constexpr int64_t kPollMilliseconds = 50;
constexpr int64_t kFanIn = 16;  // shares report to their group's tally, and groups to the stage's

int64_t whole_lines(int64_t bytes) { return (bytes + 63) / 64 * 64; }

int64_t groups_of(int64_t shares) { return (shares + kFanIn - 1) / kFanIn; }

int64_t milliseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

template <class T>
T* construct(std::byte*& memory, int64_t count) {
  T* const first = reinterpret_cast<T*>(memory);
  memory = reinterpret_cast<std::byte*>(std::uninitialized_default_construct_n(first, count));
  return first;
}

}  // namespace

struct Executable::Call {
  std::span<const uintptr_t> buffers;
  std::byte* workspace;
  bool (*interrupted)();
  int64_t next_poll = milliseconds() + kPollMilliseconds;
  Gate* gates = nullptr;  // one after each stage
  Cursor* cursors = nullptr;
  Tally *groups = nullptr, *all_groups = nullptr;
  std::optional<Failure> failure{};
  std::atomic<bool> stopped{false};

  void poll() {
    if (stopped || milliseconds() < next_poll) return;
    if (interrupted()) stopped = true;
    next_poll = milliseconds() + kPollMilliseconds;
  }
};

Executable::Executable(std::vector<Task> tasks, std::vector<Launch> launches, std::vector<Address> addresses,
                       int threads)
    : tasks_(std::move(tasks)), launches_(std::move(launches)), addresses_(std::move(addresses)) {
  for (size_t i = 0; i < launches_.size(); ++i) {
    const TilingHeader& header = tasks_.at(launches_[i].task).header();
    scratch_size_ = std::max(scratch_size_, whole_lines(header.scratch));
    workspace_size_ = std::max(workspace_size_, whole_lines(header.workspace));
    if (launches_[i].check_only) {
      add_stage(i, Phase::kCheck, 1);
      continue;
    }
    add_stage(i, Phase::kRun, header.blocks);
    add_stage(i, Phase::kFinish, header.finish_blocks);
    // All threads or one: OpenMP restarts threads whenever the size of the team changes.
    if (header.blocks > 1) threads_ = threads;
  }
  if (threads_ > 1) {
    team_size_ = stages_.size() * sizeof(Gate) + threads_ * sizeof(Cursor) + (groups_of(threads_) + 1) * sizeof(Tally);
  }
}

void Executable::add_stage(size_t launch, Phase phase, int64_t blocks) {
  const int64_t first = stages_.empty() ? 0 : stages_.back().first + stages_.back().blocks;
  if (blocks) stages_.push_back({launch, phase, first, blocks});
}

std::optional<Failure> Executable::run(std::span<const uintptr_t> buffers, std::byte* memory,
                                       bool (*interrupted)()) const {
  Call call{buffers, memory + team_size_, interrupted};
  if (threads_ == 1) {
    work_alone(call);
    return call.failure;
  }
  call.gates = construct<Gate>(memory, stages_.size());
  call.cursors = construct<Cursor>(memory, threads_);
  call.groups = construct<Tally>(memory, groups_of(threads_));
  call.all_groups = construct<Tally>(memory, 1);
#pragma omp parallel num_threads(threads_)
  work(call, omp_get_thread_num(), omp_get_num_threads());
  return call.failure;
}

void Executable::work_alone(Call& call) const {
  for (const Stage& stage : stages_) {
    if (stage.first) call.poll();
    for (int64_t block = 0; block < stage.blocks; ++block) run_block(call, stage, block, block - 1, 0);
  }
}

// A thread passes by the stages that have no share for it. But the one that ends a stage always enters the next, and
// sees to it that no block is left: a thread that has lost its core holds up the rest only if it is inside a block.
void Executable::work(Call& call, int thread, int threads) const {
  bool ended_last = false;
  for (size_t i = 0; i < stages_.size(); ++i) {
    if (thread >= stages_[i].blocks && !ended_last) continue;
    if (i) call.gates[i - 1].wait();
    if (i && thread == 0) call.poll();
    ended_last = take_part(call, stages_[i], call.gates[i], thread, std::min<int64_t>(threads, stages_[i].blocks));
    if (ended_last) call.gates[i].open();
  }
  call.gates[stages_.size() - 1].wait();  // OpenMP's own wait may spin for much longer
}

// A thread's share is the same in every call, so its weights stay in its own cache and on its own NUMA node. After
// that it helps its neighbours, the nearest first. True if it ended the stage's last block.
bool Executable::take_part(Call& call, const Stage& stage, const Gate& ended, int thread, int64_t shares) const {
  const auto start = [&](int64_t share) { return stage.first + stage.blocks * std::min(share, shares) / shares; };
  int64_t previous = -1;
  for (int64_t visited = 0; visited < shares && !ended.is_open(); ++visited) {
    const int64_t share = (thread + visited) % shares, begin = start(share), end = start(share + 1);
    int64_t count = 0;
    for (int64_t number; (number = call.cursors[share].claim(begin, end)) >= 0; ++count) {
      run_block(call, stage, number - stage.first, previous, thread);
      previous = number - stage.first;
    }
    const int64_t group = share / kFanIn;
    if (count && call.groups[group].completes(count, start((group + 1) * kFanIn) - start(group * kFanIn)) &&
        call.all_groups->completes(1, groups_of(shares))) {
      return true;
    }
  }
  return false;
}

void Executable::run_block(Call& call, const Stage& stage, int64_t block, int64_t previous, int thread) const {
  if (call.stopped.load(std::memory_order_relaxed)) return;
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
