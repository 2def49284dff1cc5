// out[t] = silu(bias + sum over j of weight[j] * x[t - (taps - 1) + j]). The state holds the x before a step's first.
#include "tiling/causal_conv.h"

#include <utility>

#include "common/functions.h"
#include "recurrent/sequences.h"

namespace atb {
namespace {

struct CausalConv : CausalConvArguments {
  const RecurrentSequences sequences{query_start_loc, seq_lens, state_ids, x.size(0)};
  const int64_t taps = weight.size(0);

  Fault check(Block) const { return sequences.check(state.size(0), sorted_ids); }

  void run(Block block) const {
    int64_t weighted = -1;  // the first channel of the strip in `weights`
    for (const int64_t item : block.items(tiling)) {
      const RecurrentSequence sequence = sequences[item % sequences.count()];
      const int64_t channel = item / sequences.count() * strip, n = std::min(strip, x.size(1) - channel);
      if (std::exchange(weighted, channel) != channel) widen_weights(channel, n);
      if (sequence.has_work()) convolve(sequence, channel, n);
      for (const int64_t t : sequence.idle_tokens()) write_zeros(out.row(t, channel), n);
    }
  }

  void widen_weights(int64_t channel, int64_t n) const {
    bias ? widen_into(weights, bias.row(channel), n) : write_zeros(as_row(weights), n);
    for (int64_t j = 0; j < taps; ++j) widen_into(weights + (1 + j) * strip, weight.row(j, channel), n);
  }

  // The window is a ring of the last `taps` inputs.
  void convolve(const RecurrentSequence& sequence, int64_t channel, int64_t n) const {
    const auto input = [&](int64_t i) { return window + i % taps * strip; };
    for (int64_t j = 0; j + 1 < taps; ++j) {
      sequence.fresh ? write_zeros(as_row(input(j)), n) : widen_into(input(j), state.row(sequence.row, j, channel), n);
    }
    const int64_t count = sequence.end - sequence.first;
    for (int64_t i = 0; i < count; ++i) {
      widen_into(input(i + taps - 1), x.row(sequence.first + i, channel), n);
      prefetch(x.row(sequence.first + i + 1, channel), i + 1 < count ? n : 0);
      write_sums(out.row(sequence.first + i, channel), input(i), n);
    }
    for (int64_t j = 0; j + 1 < taps; ++j) narrow(state.row(sequence.row, j, channel), input(count + j), n);
  }

  void write_sums(Row result, const float* oldest, int64_t n) const {
    const float *const ring = window, *const factors = weights;
    write(result, n, [=, taps = taps, strip = strip, gated = silu](auto at) ATB_FORMULA {
      Vec total = at(factors);
      const float* input = oldest;
      for (int64_t j = 1; j <= taps; ++j) {
        total = fma(at(factors + j * strip), at(input), total);
        input = input + strip == ring + taps * strip ? ring : input + strip;
      }
      return gated ? atb::silu(total) : total;
    });
  }
};

Registered<CausalConv> registered;

}  // namespace
}  // namespace atb
