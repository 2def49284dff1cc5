// out = softmax(q @ k^T * scale + mask) @ v, one chunk of keys at a time.
#include "tiling/attention.h"

#include "attention/streaming.h"

namespace atb {
namespace {

// One query head's softmax over some keys, before the division: out = values / total.
struct Partial {
  float* values;
  float &peak, &total;

  Partial(float* first, int64_t row, int64_t width)
      : values(first + row * stride(width)), peak(values[width]), total(values[width + 1]) {}

  static int64_t stride(int64_t width) { return width + 16; }

  // A part that saw no key changes no bit, just as if its chunk had not been visited.
  void absorb(const Partial& part, int64_t width) const {
    if (part.total == 0) return;
    if (total == 0) return void(std::copy_n(part.values, width + 2, values));
    const float fading = std::exp(-std::abs(peak - part.peak));
    const float mine = peak < part.peak ? fading : 1, theirs = peak < part.peak ? 1 : fading;
    write(values, width, [&](auto at) ATB_FORMULA { return fma(at(values), Vec(mine), at(part.values) * theirs); });
    total = total * mine + part.total * theirs;
    peak = std::max(peak, part.peak);
  }
};

struct Attention : Streaming {
  static constexpr float kLargestByte = 127;
  const int64_t kv_heads = k.size(2), group = q.size(2) / kv_heads;
  const int64_t state_size = block_tokens * block_heads * Partial::stride(padded);

  void run(Block block) const {
    const int64_t run_index = block.index / splits, split = block.index % splits;
    for_work(run_index, [&](const Work& work) {
      load_queries(work);
      if (!keys_in_place) wakefulness.expect(key_multiplier, work.rows);
      if (rounding != Rounding::NONE) find_peaks(work);
      const auto boundary = [&](int64_t i) { return work.chunks.begin + work.chunks.size() * i / splits; };
      if (boundary(split) == boundary(split + 1) && splits > 1) return;
      streams(work) ? fetch_first_keys(work, keys_of(work, boundary(split))) : look_for_keys(work, boundary(split));
      lookahead.finish();
      if (splits == 1) {
        return merge_and_store(work, [&](int64_t c, float* room) {
          attend(work, c, room);
          return room;
        });
      }
      for (int64_t c = boundary(split); c < boundary(split + 1); ++c) {
        attend(work, c, shared_partial(block, run_index, c - work.chunks.begin));
      }
    });
  }

  void finish(Block block) const {
    for_work(block.index, [&](const Work& work) {
      merge_and_store(work,
                      [&](int64_t c, float*) { return shared_partial(block, block.index, c - work.chunks.begin); });
    });
  }

  float* shared_partial(const Block& block, int64_t run_index, int64_t c) const {
    return reinterpret_cast<float*>(block.workspace) + (run_index * max_chunks + c) * state_size;
  }

  // Late tokens see the most keys, so they start first.
  template <class Body>
  void for_work(int64_t run_index, Body body) const {
    const int64_t runs = ceil_div(q.size(1), block_tokens), parts = ceil_div(group, block_heads);
    const int64_t part = run_index / runs % parts, stream = run_index / runs / parts, kv_head = stream % kv_heads;
    const int64_t first = (runs - 1 - run_index % runs) * block_tokens,
                  first_head = kv_head * group + part * block_heads;
    const Span tokens{first, std::min(first + block_tokens, q.size(1))};
    const Span heads{first_head, std::min(first_head + block_heads, (kv_head + 1) * group)};
    for_sequences(stream / kv_heads, kv_head, tokens, [&](const Sequence& sequence, Span queries) {
      const Span keys = visible(sequence, queries), chunks{keys.begin / chunk, ceil_div(keys.end, chunk)};
      body(Work{sequence, queries, heads, kv_head, queries.size() * heads.size(), keys, chunks});
    });
  }

  // partial_of(c, room) gives chunk c's rows, in that room unless the work was split. The first needs no merging.
  template <class PartialOf>
  void merge_and_store(const Work& work, PartialOf partial_of) const {
    int64_t c = work.chunks.begin;
    float* const merged = merged_state;
    if (prior || work.chunks.empty() || splits > 1) {
      for_rows(work, [&](int64_t row, const Query& query) { start({merged, row, padded}, query); });
    } else {
      partial_of(c++, merged);
    }
    for (; c < work.chunks.end; ++c) {
      float* const partial = partial_of(c, chunk_state);
      for (int64_t row = 0; row < work.rows; ++row) Partial(merged, row, padded).absorb({partial, row, padded}, padded);
    }
    for_rows(work, [&](int64_t row, const Query& query) { store_result({merged, row, padded}, query, work.kv_head); });
  }

  // An earlier result is a part whose weights sum to 1.
  void start(Partial merged, const Query& query) const {
    merged.total = 0;
    if (!prior) return;
    widen_into(merged.values, row_of(prior, query), value_width);
    std::fill(merged.values + value_width, merged.values + padded, 0.f);
    merged.peak = first_value(row_of(prior_lse, query));
    merged.total = merged.peak != -kInfinity;
  }

  void store_result(Partial result, const Query& query, int64_t kv_head) const {
    if (lse) {
      const float log_total = result.total == 0 ? -kInfinity : result.peak + std::log(result.total);
      narrow(row_of(lse, query), &log_total, 1);
    }
    if (result.total == 0) return write_zeros(row_of(out, query), value_width);
    if (v_descale) dequantize(result, kv_head);
    if (sinks) result.total += std::exp(first_value(sinks.row(query.head)) - result.peak);
    const float factor = (pv_descale ? unit_of_sums(query.head) : 1) / result.total;
    write(row_of(out, query), value_width, [&](auto at) ATB_FORMULA { return at(result.values) * factor; });
  }

  // What a weight of 1 is rounded to.
  float levels(int64_t head) const {
    if (rounding == Rounding::BY_PEAK) return kLargestByte;
    return rounding == Rounding::TIMES_SCALE ? number_at(p_scale, head) : 1 / number_at(p_scale, head);
  }

  float unit_of_sums(int64_t head) const {
    return number_at(pv_descale, head) / (rounding == Rounding::TIMES_SCALE ? 1 : levels(head));
  }

  // The weighted sum of (v + offset) * descale, from that of the int8 v.
  void dequantize(Partial result, int64_t head) const {
    const float* const descale = v_descale.row(head * value_width).as<float>();
    const int32_t* const offset = v_offset.row(head * value_width).as<int32_t>();
    for (int64_t i = 0; i < value_width; ++i) {
      result.values[i] = (result.values[i] + (offset ? offset[i] * result.total : 0)) * descale[i];
    }
  }

  Span keys_of(const Work& work, int64_t c) const { return work.keys.within({c * chunk, (c + 1) * chunk}); }

  // Without the keys at either end that a boolean mask hides from every row, as it hides padding.
  Span unmasked(const Work& work, Span keys) const {
    if (keys.empty() || !work.sequence.masked || mask.dtype() != DType::BOOL ||
        scoring.mask_kind != MaskKind::ZERO_HIDES)
      return keys;
    uint8_t* const shown = reinterpret_cast<uint8_t*>(mask_buffer);
    int64_t first = 0, end = keys.size();
    std::fill_n(shown, end, 0);
    for_rows(work, [&](int64_t, const Query& query) {
      if (shown[0] && shown[end - 1]) return;
      const uint8_t* const row = mask_row(query, keys.begin).as<uint8_t>();
#pragma omp simd
      for (int64_t i = 0; i < end; ++i) shown[i] |= row[i];
    });
    while (first < end && !shown[first]) ++first;
    while (first < end && !shown[end - 1]) --end;
    return {keys.begin + first, keys.begin + end};
  }

  // Weights are rounded against a row's largest of all, so that takes a pass of its own.
  void find_peaks(const Work& work) const {
    std::fill_n(peaks, work.rows, -kInfinity);
    for (int64_t c = work.chunks.begin; c < work.chunks.end; ++c) {
      const Span keys = keys_of(work, c);
      if (keys.empty()) continue;
      multiply_keys(work, keys, scores_of(0, keys));
      find_scores(work, keys, chunk_state);
    }
  }

  // Keys that are multiplied in place are read in order, which the core foresees better by itself.
  void look_for_keys(const Work& work, int64_t c) const {
    if (keys_in_place) return;
    if (!fetched_by_tiles(k, work)) lookahead.add(*this, k, work.sequence, work.kv_head, keys_of(work, c));
    lookahead.add(*this, k_rope, work.sequence, work.kv_head, keys_of(work, c));
  }

  // Reduces chunk c to one Partial for each row. Meanwhile memory brings its values, and the next chunk's keys.
  void attend(const Work& work, int64_t c, float* partial) const {
    const Span keys = unmasked(work, keys_of(work, c));
    if (keys.empty() || out_of_band(work.queries, keys)) {
      return for_rows(work, [&](int64_t row, const Query&) { Partial(partial, row, padded).total = 0; });
    }
    streams(work) ? reduce_streaming(work, keys, c, partial) : reduce_in_panels(work, keys, c, partial);
    if (work.queries.size() > 1) redo_spoilt_rows(work, keys, partial);
  }

  void reduce_streaming(const Work& work, Span keys, int64_t c, float* partial) const {
    list_heads(work, keys, keys_of(work, c + 1));
    stream_keys(work, keys);
    find_scores(work, keys, partial);
    find_weights(work, keys, partial);
    stream_values(work, keys, {partial, Partial::stride(padded)});
  }

  void reduce_in_panels(const Work& work, Span keys, int64_t c, float* partial) const {
    if (v.row().data != k.row().data) lookahead.add(*this, v, work.sequence, work.kv_head, keys);
    look_for_keys(work, c + 1);
    lookahead.spread_over(key_steps(keys) + work.rows + value_steps(keys));
    multiply_keys(work, keys, scores_of(0, keys));
    find_scores(work, keys, partial);
    find_weights(work, keys, partial);
    weigh(work, keys, {0, work.rows}, {partial, Partial::stride(padded)});
    lookahead.finish();
  }

  // Each pass takes all the rows, so that the core works on the next while it reduces one.
  void find_scores(const Work& work, Span keys, float* partial) const {
    for_rows(work, [&](int64_t row, const Query& query) ATB_FORMULA {
      const Span seen = visible(work.sequence, query.index).within(keys);
      float peak = seen.empty() ? -kInfinity : to_scores(scores_of(row, keys), query, seen);
      if (rounding != Rounding::NONE) peak = peaks[row] = std::max(peaks[row], peak);
      Partial(partial, row, padded).peak = peak;
    });
  }

  void find_weights(const Work& work, Span keys, float* partial) const {
    if (scaled_heads) read_scales(value_scales, v, work, keys, value_width);
    for_rows(work, [&](int64_t row, const Query& query) ATB_FORMULA {
      const Partial result(partial, row, padded);
      float* const scores = scores_of(row, keys);
      keep_busy();
      result.total = to_weights(row, scores, keys, visible(work.sequence, query.index).within(keys), result.peak);
      if (rounding != Rounding::NONE) round_to_levels(scores + keys.begin, keys.size(), levels(query.head));
    });
  }

  static void round_to_levels(float* weights, int64_t n, float top) {
    write(weights, n, [=](auto at) ATB_FORMULA { return nearbyint(at(weights) * top); });
  }

  // A zero weight does not cancel a NaN or an infinity, so a row that met one is redone on its own keys.
  void redo_spoilt_rows(const Work& work, Span keys, float* partial) const {
    for_rows(work, [&](int64_t row, const Query& query) {
      const Span seen = visible(work.sequence, query.index).within(keys);
      float* const values = Partial(partial, row, padded).values;
      if (seen.empty() || seen.size() == keys.size()) return;
      if (!std::isnan(sum(padded, [=](auto at) ATB_FORMULA { return at(values); }))) return;
      weigh(work, seen, {row, row + 1}, {values, 0});
    });
  }
};

Registered<Attention> registered;

}  // namespace
}  // namespace atb
