// The launch loop: a list of launches that runs in one OpenMP region, and allocates nothing.
#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/abi.h"

namespace atb {

// An offset into one of a call's buffers. With kAbsolute, the offset is the pointer.
struct Address {
  static constexpr int kAbsolute = -1;
  int buffer;
  int64_t offset;
};

struct Task {
  const KernelEntry* kernel;
  std::string tiling;

  const TilingHeader& header() const { return *reinterpret_cast<const TilingHeader*>(tiling.data()); }
};

struct Launch {
  int task;
  std::vector<int> operands;  // indices of addresses
  bool check_only;
};

struct Failure {
  size_t launch;
  Fault fault;
};

class Gate;

class Executable {
 public:
  Executable(std::vector<Task> tasks, std::vector<Launch> launches, std::vector<Address> addresses, int threads);

  // Bytes, aligned to a cache line, that a run needs for the threads' counters, scratch and the kernels' workspace.
  int64_t memory_size() const { return team_size_ + workspace_size_ + threads_ * scratch_size_; }

  // Stops at the first failed check, or soon after `interrupted`, polled on the calling thread, says so.
  std::optional<Failure> run(std::span<const uintptr_t> buffers, std::byte* memory, bool (*interrupted)()) const;

 private:
  enum class Phase { kCheck, kRun, kFinish };

  // Blocks that may run side by side, once all of the stage before have ended.
  struct Stage {
    size_t launch;
    Phase phase;
    int64_t first, blocks;  // `first` counts the blocks of the stages before
  };

  struct Call;

  void add_stage(size_t launch, Phase phase, int64_t blocks);
  void work_alone(Call& call) const;
  void work(Call& call, int thread, int threads) const;
  bool take_part(Call& call, const Stage& stage, const Gate& ended, int thread, int64_t shares) const;
  void run_block(Call& call, const Stage& stage, int64_t block, int64_t previous, int thread) const;

  std::vector<Task> tasks_;
  std::vector<Launch> launches_;
  std::vector<Address> addresses_;
  std::vector<Stage> stages_;
  int threads_ = 1;
  int64_t team_size_ = 0, workspace_size_ = 0, scratch_size_ = 0;
};

}  // namespace atb
