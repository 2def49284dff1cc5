// out[b] = the last row of sequence b, or zeros if it has none.
#include "tiling/pad.h"

#include "extend.h"

namespace atb {
namespace {

struct Pad : PadArguments {
  Fault check(Block) const { return check_lengths("seq_len", seq_len, x.size(0)); }

  void run(Block block) const {
    const auto sequences = block.items(tiling);
    const int64_t hidden = out.size(1);
    int64_t end = 0;
    for (int64_t b = 0; b < sequences.front(); ++b) end += seq_len.integer(b);
    for (const int64_t b : sequences) {
      const int64_t length = seq_len.integer(b);
      end += length;
      length ? convert(out.row(b), x.row(end - 1), hidden, nullptr) : write_zeros(out.row(b), hidden);
    }
  }
};

Registered<Pad> registered;

}  // namespace
}  // namespace atb
