// Joins right-padded token ids, and records how much padding came before each.
#include "tiling/unpad.h"

namespace atb {
namespace {

struct Unpad : UnpadArguments {
  Fault check(Block) const {
    const int64_t batch = input_ids.size(0), width = input_ids.size(1);
    int64_t padding = 0;
    for (int64_t b = 0; b < batch; ++b) {
      const int64_t length = seq_len.integer(b), claimed = cum_offsets.integer(b);
      if (length < 0 || length > width) return {"seq_len", b, length, "a length from 0 to {}", width};
      padding += width - length;
      if (claimed != padding) return {"cum_offsets_now", b, claimed, "the padding so far, {}", padding};
    }
    const int64_t tokens = batch * width - padding, claimed = token_num.integer(0);
    return claimed == tokens ? Fault{} : Fault{"token_num", 0, claimed, "the sum of seq_len, {}", tokens};
  }

  void run(Block block) const {
    const int64_t width = input_ids.size(1), tokens = token_num.integer(0);
    for (const int64_t b : block.items(tiling)) {
      const int64_t length = seq_len.integer(b), before = b ? cum_offsets.integer(b - 1) : 0;
      const int64_t first = b * width - before;
      *offsets_before.row(b).as<int32_t>() = before;
      convert(joined.row(first), input_ids.row(b), length, nullptr);
      std::fill_n(padding_offset.row(first).as<int32_t>(), length, before);
      write_zeros(joined.row(tokens + before), width - length);
      write_zeros(padding_offset.row(tokens + before), width - length);
    }
  }
};

Registered<Unpad> registered;

}  // namespace
}  // namespace atb
