// out = softmax(q @ k^T * scale + mask) @ v, one chunk of keys at a time.
#include "tiling/attention.h"

#include "attention/scoring.h"
#include "common/functions.h"
#include "matmul/matmul.h"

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

// A head of a cache is one row of values or, in the NZ layout, several pieces.
bool is_plain(Tensor cache) { return is_float(cache.dtype()) && cache.rank() == 4; }

// n values of a head, from `first` on, which begins a piece.
void widen_head(float* buffer, Tensor cache, Row head, int64_t first, int64_t n) {
  if (cache.rank() == 4) return widen_into(buffer, head + first, n);
  const int64_t piece = cache.size(4);
  for (int64_t i = 0; i < n; i += piece) widen_into(buffer + i, head + (first + i) / piece * cache.stride(3), piece);
}

float number_at(Tensor vector, int64_t i) { return *vector.row(i).as<float>(); }

struct Attention : Scoring {
  static constexpr int64_t kRowsInPlace = 6;
  static constexpr float kLargestByte = 127;
  const int64_t width = q.size(3), rope_width = q_rope ? q_rope.size(3) : 0;
  const int64_t value_width = out.size(3), padded = round_up(value_width, kPanel);
  const int64_t kv_heads = k.size(2), group = q.size(2) / kv_heads;
  const int64_t state_size = block_tokens * block_heads * Partial::stride(padded);

  // Some queries of one sequence, and some of the heads that share one KV head. The rows go by query, then by head.
  struct Work {
    Sequence sequence;
    Span queries, heads;
    int64_t kv_head, rows;
    Span keys, chunks;
  };

  void run(Block block) const {
    const int64_t run_index = block.index / splits, split = block.index % splits;
    for_work(run_index, [&](const Work& work) {
      load_queries(work);
      if (rounding != Rounding::NONE) find_peaks(work);
      if (splits == 1) {
        return merge_and_store(work, merged_state, [&](int64_t c) {
          attend(work, c, chunk_state);
          return chunk_state;
        });
      }
      const auto boundary = [&](int64_t i) { return work.chunks.begin + work.chunks.size() * i / splits; };
      for (int64_t c = boundary(split); c < boundary(split + 1); ++c) {
        attend(work, c, shared_partial(block, run_index, c));
      }
    });
  }

  void finish(Block block) const {
    for_work(block.index, [&](const Work& work) {
      merge_and_store(work, merged_state, [&](int64_t c) { return shared_partial(block, block.index, c); });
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

  // Calls body(row, query).
  template <class Body>
  ATB_INLINE void for_rows(const Work& work, Body body) const {
    for (int64_t index = work.queries.begin, row = 0; index < work.queries.end; ++index) {
      for (int64_t head = work.heads.begin; head < work.heads.end; ++head)
        body(row++, Query{work.sequence, index, head});
    }
  }

  static Row row_of(Tensor x, const Query& query) { return x.row(query.sequence.batch, query.token(), query.head); }

  // Scaling a query once spares scaling every int8 key.
  void load_queries(const Work& work) const {
    for_rows(work, [&](int64_t row, const Query& query) {
      std::byte* const place = query_buffer + row * query_bytes;
      float* const values = reinterpret_cast<float*>(place);
      if (qk_descale) {
        const int8_t* const bytes = row_of(q, query).as<int8_t>();
        write(values, width,
              [=, by = Vec(number_at(qk_descale, query.head))](auto at) ATB_FORMULA { return at(bytes) * by; });
      } else {
        prepare(key_multiplier.dot, place, row_of(q, query), width);
      }
      if (const float* const descale = k_descale.row(work.kv_head * width).as<float>()) {
        write(values, width, [=](auto at) ATB_FORMULA { return at(values) * at(descale); });
      }
      prepare(key_multiplier.dot, place + rope_offset, row_of(q_rope, query), rope_width);
    });
  }

  template <class PartialOf>
  void merge_and_store(const Work& work, float* merged, PartialOf partial_of) const {
    for_rows(work, [&](int64_t row, const Query& query) { start({merged, row, padded}, query); });
    for (int64_t c = work.chunks.begin; c < work.chunks.end; ++c) {
      float* const partial = partial_of(c);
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
    widen_into(&merged.peak, row_of(prior_lse, query), 1);
    merged.total = merged.peak != -kInfinity;
  }

  void store_result(Partial result, const Query& query, int64_t kv_head) const {
    if (lse) {
      const float log_total = result.total == 0 ? -kInfinity : result.peak + std::log(result.total);
      narrow(row_of(lse, query), &log_total, 1);
    }
    if (result.total == 0) return write_zeros(row_of(out, query), value_width);
    if (v_descale) dequantize(result, kv_head);
    const float divisor = pv_descale ? result.total / unit_of_sums(query.head) : result.total;
    write(row_of(out, query), value_width, [&](auto at) ATB_FORMULA { return at(result.values) / divisor; });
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
    if (keys.empty() || !work.sequence.masked || mask.dtype() != DType::BOOL || mask_kind != MaskKind::ZERO_HIDES)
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
    for (int64_t c = work.chunks.begin; c < work.chunks.end; ++c) find_weights(work, c, keys_of(work, c), chunk_state);
  }

  // Column j of the buffer is position c * chunk + j. Gives the first row, to be indexed by position.
  float* find_weights(const Work& work, int64_t c, Span keys, float* partial) const {
    float* const scores = score_buffer - c * chunk;
    multiply_keys(work, keys, scores);
    for_rows(work, [&](int64_t row, const Query& query) {
      soften(scores + row * chunk, query, keys, {partial, row, padded}, peaks + row);
    });
    return scores;
  }

  // Reduces chunk c to one Partial for each row.
  void attend(const Work& work, int64_t c, float* partial) const {
    const Span keys = unmasked(work, keys_of(work, c));
    if (keys.empty() || out_of_band(work.queries, keys)) {
      return for_rows(work, [&](int64_t row, const Query&) { Partial(partial, row, padded).total = 0; });
    }
    const float* const weights = find_weights(work, c, keys, partial);
    weigh(work, keys, weights, work.rows, partial);

    // A zero weight does not cancel a NaN or an infinity, so a row that met one is redone on its own keys.
    if (work.queries.size() == 1) return;
    for_rows(work, [&](int64_t row, const Query& query) {
      const Span seen = visible(work.sequence, query.index).within(keys);
      float* const values = Partial(partial, row, padded).values;
      if (seen.empty() || seen.size() == keys.size()) return;
      if (!std::isnan(sum(padded, [=](auto at) ATB_FORMULA { return at(values); }))) return;
      weigh(work, seen, weights + row * chunk, 1, values);
    });
  }

  void multiply_keys(const Work& work, Span keys, float* scores) const {
    const Operand queries{key_multiplier, query_buffer, query_bytes, work.rows, width};
    const Operand rotary{key_multiplier, query_buffer + rope_offset, query_bytes, work.rows, rope_width};
    const bool latent = v.row().data == k.row().data;
    for (int64_t first = keys.begin / kPanel * kPanel; first < keys.end; first += kPanel) {
      const Span columns = keys.within({first, first + kPanel});
      if (!latent) fetch(v, work, columns);
      multiply_panel(queries, k, work, columns, {scores + first, chunk, false});
      if (k_rope) multiply_panel(rotary, k_rope, work, columns, {scores + first, chunk, true});
    }
  }

  // A wide head goes in pieces, each of which stays in L1. Memory brings later keys meanwhile: through the tiles if
  // they lie in one run and several tiles share the work, as a burst of requests would stall the core.
  void multiply_panel(const Operand& queries, Tensor cache, const Work& work, Span keys, Sums sums) const {
    const std::byte* rows[kPanel] = {};
    const DType dtype = find_keys(rows, cache, work, keys, queries.depth);
    const int64_t first = keys.begin / kPanel * kPanel;
    const Span later = work.keys.within({first + 2 * kPanel, first + 3 * kPanel});
    const bool by_tiles = work.rows > key_multiplier.tile_rows && cache.stride(1) == queries.depth && queries.depth;
    for (int64_t column = 0;; column += key_piece, sums.resume = true) {
      const Operand piece = queries.part(column, key_piece);
      const std::byte* upcoming = nullptr;
      if (by_tiles && !later.empty()) {
        const int64_t key = later.begin + later.size() * column / queries.depth;
        for_pages(cache, work.sequence, work.kv_head, {key, key + 1}, [&](Span, Row row) { upcoming = row.data; });
      }
      multiply(piece, transpose_into_panel(rows, dtype, piece.depth, key_panel), sums, upcoming);
      if (column + key_piece >= queries.depth) break;
      for (const std::byte*& row : rows) row += row ? key_piece * itemsize(dtype) : 0;
    }
    if (!by_tiles) fetch(cache, work, later);
  }

  // Points each of a panel's rows at the key that its position gives, or at an fp32 copy. Gives their type.
  DType find_keys(const std::byte** rows, Tensor cache, const Work& work, Span keys, int64_t depth) const {
    const bool plain = is_plain(cache);
    for_pages(cache, work.sequence, work.kv_head, keys, [&](Span run, Row row) {
      const int64_t first = run.begin % kPanel, step = row.bytes(cache.stride(1));
      for (int64_t i = 0; i < run.size(); ++i) rows[first + i] = row.data + i * step;
      for (int64_t i = 0; i < run.size() && !plain; ++i) {
        float* const copy = widened_keys + (first + i) * depth;
        widen_head(copy, cache, row + i * cache.stride(1), 0, depth);
        rows[first + i] = as_row(copy).data;
      }
    });
    return plain ? cache.dtype() : DType::FLOAT32;
  }

  void fetch(Tensor cache, const Work& work, Span keys) const {
    for_pages(cache, work.sequence, work.kv_head, keys, [&](Span run, Row row) {
      for (int64_t i = 0; i < run.size(); ++i) prefetch(row + i * cache.stride(1), cache.size(3));
    });
  }

  // Turns one row of products into weights: exp(score - peak) where seen, and zero for the rest of `keys`.
  void soften(float* scores, const Query& query, Span keys, Partial result, float* peak_so_far) const {
    const Span seen = visible(query.sequence, query.index).within(keys);
    result.total = 0;
    if (seen.empty()) return void(std::fill(scores + keys.begin, scores + keys.end, 0.f));
    // Whole vectors at fixed positions keep the order of the sum the same for every tiling.
    const Span whole{seen.begin / (2 * kLanes) * (2 * kLanes), round_up(seen.end, 2 * kLanes)};
    float* const values = scores + whole.begin;
    to_scores(scores, query, seen, whole);
    std::fill(values, scores + seen.begin, -kInfinity);
    std::fill(scores + seen.end, scores + whole.end, -kInfinity);

    result.peak = maximum(whole.size(), [=](auto at) ATB_FORMULA { return at(values); });
    if (rounding != Rounding::NONE) result.peak = *peak_so_far = std::max(*peak_so_far, result.peak);
    const float peak = result.peak == -kInfinity ? 0 : result.peak;
    result.total = sum(whole.size(), [=](auto at) ATB_FORMULA {
      const Vec weight = exp_negative(at(values) - peak);
      at.put(values, weight);
      return weight;
    });
    if (rounding != Rounding::NONE) {
      write(values, whole.size(),
            [=, top = Vec(levels(query.head))](auto at) ATB_FORMULA { return nearbyint(at(values) * top); });
    }
    std::fill(scores + std::min(keys.begin, whole.begin), values, 0.f);
    std::fill(scores + whole.end, scores + std::max(keys.end, whole.end), 0.f);
  }

  // partial = weights @ v. A few rows read the cache where it lies; many share a widened panel, which stays in L1.
  void weigh(const Work& work, Span keys, const float* weights, int64_t rows, float* partial) const {
    if (value_multiplier.dot != Dot::FLOAT32) return weigh_in_pairs(work, keys, weights, rows, partial);
    const auto add = [&](Span run, int64_t column, const Panel& values) {
      multiply({value_multiplier, weights + run.begin, 4 * chunk, rows, run.size()}, values,
               {partial + column, Partial::stride(padded), run.begin > keys.begin});
    };
    if (rows <= kRowsInPlace && padded == value_width && is_plain(v)) {
      return for_pages(v, work.sequence, work.kv_head, keys, [&](Span run, Row row) {
        for (int64_t column = 0; column < padded; column += kPanel)
          add(run, column, rows_as_panel(row + column, v.stride(1)));
      });
    }
    find_values(work, keys, keys.begin);
    for (int64_t column = 0; column < padded; column += kPanel) add(keys, column, widened_values(keys.size(), column));
  }

  // Notes where each value lies, counting from position `first`.
  void find_values(const Work& work, Span keys, int64_t first) const {
    for_pages(v, work.sequence, work.kv_head, keys, [&](Span run, Row row) {
      for (int64_t i = 0; i < run.size(); ++i)
        value_rows[run.begin - first + i] = intptr_t((row + i * v.stride(1)).data);
    });
  }

  Row value_row(int64_t i) const { return {reinterpret_cast<std::byte*>(value_rows[i]), v.dtype()}; }

  Panel widened_values(int64_t count, int64_t column) const {
    const int64_t n = std::min(kPanel, value_width - column);
    if (n == kPanel && is_plain(v)) {
      visit(v.row(), [=, rows = value_rows, lines = value_buffer]<class T>(T*) ATB_FORMULA {
        for (int64_t i = 0; i < count; ++i) {
          const T* const values = reinterpret_cast<const T*>(rows[i]) + column;
          write(lines + i * kPanel, kPanel, [=](auto at) ATB_FORMULA { return at(values); });
        }
      });
    } else {
      std::fill_n(value_buffer, count * kPanel, 0.f);
      for (int64_t i = 0; i < count; ++i) widen_head(value_buffer + i * kPanel, v, value_row(i), column, n);
    }
    return rows_as_panel(as_row(value_buffer), kPanel);
  }

  // The same with the weights in bf16. What a dot product sums at once is fixed by position, wherever the keys begin.
  void weigh_in_pairs(const Work& work, Span keys, const float* weights, int64_t rows, float* partial) const {
    const int64_t first = keys.begin / kGroup * kGroup, count = keys.end - first;
    for (int64_t r = 0; r < rows; ++r) {
      std::byte* const place = weight_buffer + 2 * r * chunk;
      prepare(Dot::BFLOAT16, place, as_row(const_cast<float*>(weights + r * chunk + first)), count);
      write_zeros({place, DType::BFLOAT16}, keys.begin - first);
    }
    std::fill_n(value_rows, keys.begin - first, 0);
    find_values(work, keys, first);
    for (int64_t column = 0; column < padded; column += kPanel) {
      const auto row = [&](int64_t i) { return value_rows[i] ? value_row(i) + column : Row{}; };
      const Panel values =
          stack_into_panel(row, count, v.dtype(), std::min(kPanel, value_width - column), value_buffer);
      multiply({value_multiplier, weight_buffer, 2 * chunk, rows, count}, values,
               {partial + column, Partial::stride(padded)});
    }
  }
};

Registered<Attention> registered;

}  // namespace
}  // namespace atb
