// The products of a few rows, as in decode, which read each head once and where it lies.
#pragma once

#include "attention/chunk_weights.h"
#include "matmul/scattered.h"

namespace atb {

struct Streaming : ChunkWeights {
  const std::byte** const heads = reinterpret_cast<const std::byte**>(streamed_heads);

  bool streams(const Work& work) const { return work.rows <= streamed_rows; }

  // Later keys are asked for by the products before them.
  void fetch_first_keys(const Work& work, Span keys) const {
    const Span first = keys.within({0, keys.begin / kPanel * kPanel + kRowsAhead});
    lookahead.add(*this, k, work.sequence, work.kv_head, first);
  }

  // Lists the heads in the order of their use: the keys in whole panels, their values, and the keys that come next.
  void list_heads(const Work& work, Span keys, Span next) const {
    const Span panels = whole_panels(keys);
    const std::byte** place = heads + (keys.begin - panels.begin);
    place = list(place, k, work, keys);
    std::fill_n(heads, keys.begin - panels.begin, place[-1]);
    place = std::fill_n(place, panels.end - keys.end, place[-1]);
    place = list(place, v, work, keys);
    const std::byte** const end = place + kRowsAhead + kPanel;
    place = list(place, k, work, next.within({0, next.begin + kRowsAhead + kPanel}));
    std::fill(place, end, place[-1]);
  }

  void stream_keys(const Work& work, Span keys) const {
    const Span panels = whole_panels(keys);
    multiply_transposed({key_multiplier, query_buffer, query_bytes, work.rows, width}, listed(0), panels.size(),
                        scores_of(0, keys) + panels.begin, score_stride);
  }

  void stream_values(const Work& work, Span keys, Sums sums) const {
    const Operand weights{value_multiplier, scores_of(0, keys) + keys.begin, 4 * score_stride, work.rows, keys.size()};
    multiply_scattered(weights, listed(whole_panels(keys).size()), value_width, sums.data, sums.stride);
  }

  static Span whole_panels(Span keys) { return {keys.begin / kPanel * kPanel, round_up(keys.end, kPanel)}; }

  Scattered listed(int64_t first) const {
    return {heads + first, k.dtype(), k.row().bytes(std::max(width, value_width))};
  }

  // Gives the end of the list.
  const std::byte** list(const std::byte** place, Tensor cache, const Work& work, Span keys) const {
    for_pages(cache, work.sequence, work.kv_head, keys, [&](Span run, Row row) ATB_FORMULA {
      note_places(place, row.data, row.bytes(cache.stride(1)), run.size());
      place += run.size();
    });
    return place;
  }
};

}  // namespace atb
