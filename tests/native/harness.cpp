// Runs launches for tests/support/remote.py, in a process that has no Python: under the sanitizers, or emulated.
// Every tensor gets an allocation of its own, so no overrun can hide in the arena or in a neighbour.
#include <dlfcn.h>
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>

#include "runtime/executable.h"
#include "runtime/features.h"

namespace atb {
namespace {

enum class Mode : int64_t { kCheck, kRun, kAudit };

constexpr int kThreads = 2;
constexpr int64_t kPiece = 256;

void read_into(void* data, size_t size) {
  if (size && std::fread(data, size, 1, stdin) != 1) std::exit(0);  // the tests have ended
}

int64_t read_number() {
  int64_t number;
  read_into(&number, sizeof number);
  return number;
}

std::string read_text() {
  std::string text(read_number(), '\0');
  read_into(text.data(), text.size());
  return text;
}

void write_number(int64_t number) { std::fwrite(&number, sizeof number, 1, stdout); }

void write_text(const char* text) {
  write_number(std::strlen(text));
  std::fputs(text, stdout);
}

// Exactly `size` bytes of NaN, which begin `lead` bytes into a cache line.
class Memory {
 public:
  explicit Memory(int64_t size, int64_t lead = 0) : size(size) {
    if (posix_memalign(&allocation_, 64, lead + size)) std::abort();
    data = static_cast<std::byte*>(allocation_) + lead;
    poison();
    ASAN_POISON_MEMORY_REGION(allocation_, lead);
  }
  Memory(const Memory&) = delete;
  ~Memory() { std::free(allocation_); }

  void poison() { std::memset(data, 0xff, size); }

  std::byte* data;
  const int64_t size;

 private:
  void* allocation_;
};

// Takes each block's writes back out of a tensor, so that the next block cannot see them, and notes who made them.
class Ledger {
 public:
  explicit Ledger(Memory& memory) : memory_(memory), before_(memory.data, memory.data + memory.size), after_(before_) {}

  // False if an earlier block has changed one of the same bytes.
  bool collect() {
    if (!memory_.size || !std::memcmp(memory_.data, before_.data(), memory_.size)) return true;
    for (int64_t start = 0; start < memory_.size; start += kPiece) {
      const int64_t end = std::min(start + kPiece, memory_.size);
      if (!std::memcmp(memory_.data + start, &before_[start], end - start)) continue;
      for (int64_t i = start; i < end; ++i) {
        if (memory_.data[i] == before_[i]) continue;
        if (after_[i] != before_[i]) return false;
        after_[i] = memory_.data[i], memory_.data[i] = before_[i];
      }
    }
    return true;
  }

  void commit() { std::copy(after_.begin(), after_.end(), memory_.data); }

 private:
  Memory& memory_;
  std::vector<std::byte> before_, after_;
};

// Runs the blocks one at a time, each as if it were the first.
Fault audit(const Task& task, std::deque<Memory>& regions, const std::vector<void*>& pointers) {
  const TilingHeader& header = task.header();
  Memory scratch(header.scratch), workspace(header.workspace);
  for (const auto& [phase, blocks] :
       {std::pair{task.kernel->run, header.blocks}, std::pair{task.kernel->finish, header.finish_blocks}}) {
    if (!blocks) continue;
    std::deque<Ledger> ledgers(regions.begin(), regions.end());
    for (int64_t block = 0; block < blocks; ++block) {
      scratch.poison();
      phase({task.tiling.data(), pointers.data(), block, /*previous=*/-1, scratch.data, workspace.data});
      for (Ledger& ledger : ledgers) {
        if (!ledger.collect()) return {"blocks", block, block, "one writer for each byte"};
      }
    }
    for (Ledger& ledger : ledgers) ledger.commit();
  }
  return {};
}

Fault launch(const Task& task, const std::vector<void*>& pointers, bool check_only) {
  Launch only{0, {}, check_only};
  std::vector<Address> addresses;
  for (void* pointer : pointers) {
    only.operands.push_back(addresses.size());
    addresses.push_back({Address::kAbsolute, reinterpret_cast<int64_t>(pointer)});
  }
  const Executable executable({task}, {only}, addresses, kThreads);
  const Memory memory(executable.memory_size());
  const auto failure = executable.run({}, memory.data, [] { return false; });
  return failure ? failure->fault : Fault{};
}

void serve(const KernelEntry* kernel) {
  const std::string name = read_text();
  while (name != kernel->name) kernel = kernel->next;
  const Task task{kernel, read_text()};
  if (task.tiling.size() != kernel->tiling_size) std::abort();
  const Mode mode{read_number()};

  std::deque<Memory> regions;
  for (int64_t left = read_number(); left; --left) {
    const int64_t lead = read_number(), size = read_number();
    read_into(regions.emplace_back(size, lead).data, size);
  }
  std::vector<void*> pointers(read_number());
  for (void*& pointer : pointers) {
    const int64_t region = read_number(), offset = read_number();
    pointer = region < 0 ? nullptr : regions[region].data + offset;
  }

  const Fault fault =
      mode == Mode::kAudit ? audit(task, regions, pointers) : launch(task, pointers, mode == Mode::kCheck);
  write_text(fault ? fault.argument : "");
  write_text(fault ? fault.expected : "");
  for (const int64_t number : {fault.position, fault.value, fault.limit}) write_number(number);
  for (const Memory& region : regions) std::fwrite(region.data, 1, region.size, stdout);
  std::fflush(stdout);
}

}  // namespace
}  // namespace atb

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fputs(dlerror(), stderr), 1;
  const auto list = reinterpret_cast<atb::ListKernels>(dlsym(library, atb::kListKernels));
  atb::processor_features();  // asks the system for those that need its leave
  for (;;) atb::serve(list());
}
