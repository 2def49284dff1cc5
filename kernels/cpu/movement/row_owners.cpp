// For rows that come in runs, such as the tokens of sequences: each row's run, and its place there.
#include "tiling/row_owners.h"

#include "common/checks.h"

namespace atb {
namespace {

struct RowOwners : RowOwnersArguments {
  const int64_t rows = owners.size(0);

  Fault check(Block) const {
    if (ends) return check_ends("group ends", ends, rows);
    if (const Fault fault = check_lengths("lengths", lengths, rows)) return fault;
    int64_t total = 0;
    for (int64_t i = 0; i < lengths.size(0); total += lengths.integer(i++)) {
      if (lengths.integer(i) > longest)
        return {"lengths", i, lengths.integer(i), "at most the table's {} rows", longest};
    }
    if (total == rows) return {};
    return {"lengths", lengths.size(0) - 1, total, "counts that sum to the {} positions", rows};
  }

  void run(Block) const {
    const int64_t runs = (ends ? ends : lengths).size(0);
    for (int64_t run = 0, row = 0; run < runs; ++run) {
      const int64_t first = row, end = run + 1 == runs ? rows : ends ? ends.integer(run) : first + lengths.integer(run);
      for (; row < end; ++row) *owners.row(row).as<int64_t>() = run, *places.row(row).as<int64_t>() = row - first;
    }
  }
};

Registered<RowOwners> registered;

}  // namespace
}  // namespace atb
