// out = softmax(q @ k^T * scale + mask) @ v, one chunk of keys at a time.
#include "tiling/attention.h"

#include "attention/sequences.h"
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

struct Attention : Sequences {
  static constexpr int64_t kRowsInPlace = 6;
  const int64_t width = q.size(3);
  const int64_t value_width = v.size(3), padded = round_up(value_width, kPanel);
  const int64_t kv_heads = k.size(2), group = q.size(2) / kv_heads;
  const int64_t state_size = block_tokens * group * Partial::stride(padded);

  // Some queries of one sequence, for one KV head. Row r is head r % group of query r / group.
  struct Work {
    Sequence sequence;
    Span queries;
    int64_t head, rows;
    Span keys, chunks;
  };

  void run(Block block) const {
    const int64_t run_index = block.index / splits, split = block.index % splits;
    for_work(run_index, [&](const Work& work) {
      load_queries(work);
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
    const int64_t runs = ceil_div(q.size(1), block_tokens), head = run_index / runs % kv_heads;
    const int64_t first = (runs - 1 - run_index % runs) * block_tokens;
    const Span tokens{first, std::min(first + block_tokens, q.size(1))};
    for_sequences(run_index / runs / kv_heads, tokens, [&](const Sequence& sequence, Span queries) {
      const Span keys = visible(sequence, queries), chunks{keys.begin / chunk, ceil_div(keys.end, chunk)};
      body(Work{sequence, queries, head, queries.size() * group, keys, chunks});
    });
  }

  // Calls body(row, query, query head).
  template <class Body>
  ATB_INLINE void for_rows(const Work& work, Body body) const {
    for (int64_t query = work.queries.begin, row = 0; query < work.queries.end; ++query) {
      for (int64_t head = work.head * group; head < (work.head + 1) * group; ++head) body(row++, query, head);
    }
  }

  void load_queries(const Work& work) const {
    for_rows(work, [&](int64_t row, int64_t query, int64_t head) {
      std::byte* const place = query_buffer + row * query_bytes;
      prepare(key_multiplier.dot, place, q.row(work.sequence.batch, work.sequence.first_token + query, head), width);
      // Scaling the query once spares scaling every int8 key.
      if (const float* const descale = k_descale.row(work.head * width).as<float>()) {
        float* const values = reinterpret_cast<float*>(place);
        write(values, width, [=](auto at) ATB_FORMULA { return at(values) * at(descale); });
      }
    });
  }

  template <class PartialOf>
  void merge_and_store(const Work& work, float* merged, PartialOf partial_of) const {
    for (int64_t row = 0; row < work.rows; ++row) Partial(merged, row, padded).total = 0;
    for (int64_t c = work.chunks.begin; c < work.chunks.end; ++c) {
      float* const partial = partial_of(c);
      for (int64_t row = 0; row < work.rows; ++row) Partial(merged, row, padded).absorb({partial, row, padded}, padded);
    }
    for_rows(work, [&](int64_t row, int64_t query, int64_t head) {
      const Partial result(merged, row, padded);
      const Row place = out.row(work.sequence.batch, work.sequence.first_token + query, head);
      if (result.total == 0) return write_zeros(place, value_width);
      if (v_descale) dequantize(result, work.head);
      write(place, value_width, [&](auto at) ATB_FORMULA { return at(result.values) / result.total; });
    });
  }

  // The weighted sum of (v + offset) * descale, from that of the int8 v.
  void dequantize(Partial result, int64_t head) const {
    const float* const descale = v_descale.row(head * value_width).as<float>();
    const int32_t* const offset = v_offset.row(head * value_width).as<int32_t>();
    for (int64_t i = 0; i < value_width; ++i) {
      result.values[i] = (result.values[i] + (offset ? offset[i] * result.total : 0)) * descale[i];
    }
  }

  // Reduces chunk c to one Partial for each row. Column j of the scores is position c * chunk + j.
  void attend(const Work& work, int64_t c, float* partial) const {
    const int64_t origin = c * chunk;
    const Span keys = unmasked(work, work.keys.within({origin, origin + chunk}));
    if (keys.empty()) return for_rows(work, [&](int64_t row, auto...) { Partial(partial, row, padded).total = 0; });
    float* const scores = score_buffer - origin;
    score(work, keys, scores);
    for_rows(work, [&](int64_t row, int64_t query, int64_t head) {
      const Span seen = visible(work.sequence, query).within(keys);
      const Row hiding = slopes ? alibi(work.sequence, query, head, seen, mask_buffer)
                                : mask_of(work.sequence, query, head) + seen.begin;
      soften(scores + row * chunk, keys, seen, hiding, {partial, row, padded});
    });
    weigh(work, keys, scores, work.rows, partial);

    // A zero weight does not cancel a NaN or an infinity, so a row that met one is redone on its own keys.
    if (work.queries.size() == 1) return;
    for_rows(work, [&](int64_t row, int64_t query, int64_t) {
      const Span seen = visible(work.sequence, query).within(keys);
      float* const values = Partial(partial, row, padded).values;
      if (seen.empty() || seen.size() == keys.size()) return;
      if (!std::isnan(sum(padded, [=](auto at) ATB_FORMULA { return at(values); }))) return;
      weigh(work, seen, scores + row * chunk, 1, values);
    });
  }

  Row mask_of(const Sequence& sequence, int64_t query, int64_t head) const {
    return mask.row(sequence.index, head, mask_by_token ? sequence.first_token + query : query);
  }

  // Without the keys at either end that a boolean mask hides from every row, as it hides padding.
  Span unmasked(const Work& work, Span keys) const {
    if (mask.dtype() != DType::BOOL || keys.empty()) return keys;
    uint8_t* const shown = reinterpret_cast<uint8_t*>(mask_buffer);
    int64_t first = 0, end = keys.size();
    std::fill_n(shown, end, 0);
    for_rows(work, [&](int64_t, int64_t query, int64_t head) {
      if (shown[0] && shown[end - 1]) return;
      const uint8_t* const row = mask_of(work.sequence, query, head).as<uint8_t>() + keys.begin;
#pragma omp simd
      for (int64_t i = 0; i < end; ++i) shown[i] |= row[i];
    });
    while (first < end && !shown[first]) ++first;
    while (first < end && !shown[end - 1]) --end;
    return {keys.begin + first, keys.begin + end};
  }

  // A row of the mask that the slopes stand for.
  Row alibi(const Sequence& sequence, int64_t query, int64_t head, Span seen, float* buffer) const {
    const float slope = -std::abs(*slopes.row(head).as<float>());
    const int64_t farthest = visible(sequence, query).end - 1 - seen.begin;
    write(buffer, std::max<int64_t>(seen.size(), 0), [=, root = sqrt_distance](auto at) ATB_FORMULA {
      const Vec distance = float(farthest - at.index) - lane_numbers();
      return (root ? sqrt(distance) : distance) * slope;
    });
    return as_row(buffer);
  }

  void score(const Work& work, Span keys, float* scores) const {
    const Operand queries = Operand{key_multiplier, query_buffer, query_bytes, work.rows, width};
    for (int64_t first = keys.begin / kPanel * kPanel; first < keys.end; first += kPanel) {
      const Span columns = keys.within({first, first + kPanel});
      const std::byte* rows[kPanel] = {};
      for_pages(k, work.sequence, work.head, columns, [&](Span run, Row row) {
        for (int64_t i = 0, step = row.bytes(k.stride(1)); i < run.size(); ++i)
          rows[run.begin - first + i] = row.data + i * step;
      });
      fetch(v, work, columns);
      const DType dtype = k_descale ? widen_keys(rows, widened_keys) : k.dtype();
      multiply(queries, transpose_into_panel(rows, dtype, width, key_panel), {scores + first, chunk, false});
      fetch(k, work, work.keys.within({first + 2 * kPanel, first + 3 * kPanel}));
    }
  }

  // Points a panel's rows at fp32 copies of them.
  DType widen_keys(const std::byte** rows, float* buffer) const {
    for (int64_t i = 0; i < kPanel; ++i, buffer += width) {
      if (!rows[i]) continue;
      std::copy_n(reinterpret_cast<const int8_t*>(rows[i]), width, buffer);
      rows[i] = as_row(buffer).data;
    }
    return DType::FLOAT32;
  }

  void fetch(Tensor cache, const Work& work, Span keys) const {
    for_pages(cache, work.sequence, work.head, keys, [&](Span run, Row row) {
      for (int64_t i = 0; i < run.size(); ++i) prefetch(row + i * cache.stride(1), cache.size(3));
    });
  }

  // Turns one row of scores into weights: exp(score - peak) where seen, and zero for the rest of `keys`.
  void soften(float* scores, Span keys, Span seen, Row hiding, Partial result) const {
    result.total = 0;
    if (seen.empty()) return void(std::fill(scores + keys.begin, scores + keys.end, 0.f));
    // Whole vectors at fixed positions keep the order of the sum the same for every tiling.
    const Span whole{seen.begin / (2 * kLanes) * (2 * kLanes), round_up(seen.end, 2 * kLanes)};
    float* const values = scores + whole.begin;
    write(values, whole.size(), [=, factor = Vec(scale)](auto at) ATB_FORMULA { return at(values) * factor; });
    if (hiding) apply_mask(scores + seen.begin, widen(hiding, seen.size(), mask_buffer), seen.size());
    std::fill(values, scores + seen.begin, -kInfinity);
    std::fill(scores + seen.end, scores + whole.end, -kInfinity);

    result.peak = maximum(whole.size(), [=](auto at) ATB_FORMULA { return at(values); });
    const float peak = result.peak == -kInfinity ? 0 : result.peak;
    result.total = sum(whole.size(), [=](auto at) ATB_FORMULA {
      const Vec weight = exp_negative(at(values) - peak);
      at.put(values, weight);
      return weight;
    });
    std::fill(scores + std::min(keys.begin, whole.begin), values, 0.f);
    std::fill(scores + whole.end, scores + std::max(keys.end, whole.end), 0.f);
  }

  void apply_mask(float* scores, const float* values, int64_t n) const {
    const Vec if_zero(mask_kind == MaskKind::ZERO_HIDES ? -kInfinity : 0.f);
    const Vec otherwise(mask_kind == MaskKind::ZERO_HIDES ? 0.f : -kInfinity);
    write(scores, n, [=, added = mask_kind == MaskKind::ADDED](auto at) ATB_FORMULA {
      return at(scores) + (added ? at(values) : select(at(values) == 0.f, if_zero, otherwise));
    });
  }

  // partial = weights @ v. A few rows read the cache where it lies; many share a widened copy.
  void weigh(const Work& work, Span keys, const float* weights, int64_t rows, float* partial) const {
    if (value_multiplier.dot == Dot::BFLOAT16) return weigh_in_pairs(work, keys, weights, rows, partial);
    const auto add = [&](Span run, Row first, int64_t stride) {
      const Operand a{value_multiplier, weights + run.begin, 4 * chunk, rows, run.size()};
      for (int64_t column = 0; column < padded; column += kPanel) {
        multiply(a, rows_as_panel(first + column, stride),
                 {partial + column, Partial::stride(padded), run.begin > keys.begin});
      }
    };
    if (rows <= kRowsInPlace && padded == value_width && !v_descale) {
      return for_pages(v, work.sequence, work.head, keys, [&](Span run, Row row) { add(run, row, v.stride(1)); });
    }
    for_pages(v, work.sequence, work.head, keys, [&](Span run, Row row) {
      for (int64_t i = 0; i < run.size(); ++i) {
        float* const values = value_buffer + (run.begin - keys.begin + i) * padded;
        widen_into(values, row + i * v.stride(1), value_width);
        std::fill(values + value_width, values + padded, 0.f);
      }
    });
    add(keys, as_row(value_buffer), padded);
  }

  // The same with the weights in bf16. A pair begins at an even position, wherever the keys do.
  void weigh_in_pairs(const Work& work, Span keys, const float* weights, int64_t rows, float* partial) const {
    const int64_t first = keys.begin / 2 * 2, count = keys.end - first;
    for (int64_t r = 0; r < rows; ++r) {
      std::byte* const place = weight_buffer + 2 * r * chunk;
      prepare(Dot::BFLOAT16, place, as_row(const_cast<float*>(weights + r * chunk + first)), count);
      write_zeros({place, DType::BFLOAT16}, keys.begin - first);
    }
    value_rows[0] = 0;
    for_pages(v, work.sequence, work.head, keys, [&](Span run, Row row) {
      for (int64_t i = 0; i < run.size(); ++i)
        value_rows[run.begin - first + i] = intptr_t((row + i * v.stride(1)).data);
    });
    for (int64_t column = 0; column < padded; column += kPanel) {
      const auto row = [&](int64_t i) {
        return value_rows[i] ? Row{reinterpret_cast<std::byte*>(value_rows[i]), DType::BFLOAT16} + column : Row{};
      };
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
