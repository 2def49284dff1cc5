// scores = q @ k^T + q_rope @ k_rope^T. One side has to be transposed into panels: the keys, or else the queries.
#pragma once

#include "attention/work.h"
#include "matmul/matmul.h"

namespace atb {

struct KeyProducts : AttentionWork {
  // Scaling a query once spares scaling every int8 key.
  void load_queries(const Work& work) const {
    // A few heads of each token lie too far from the next token's for a core to foresee.
    if (work.queries.size() > 1)
      for_rows(work, [&](int64_t, const Query& query) { prefetch(row_of(q, query), width); });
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
    if (keys_in_place) transpose_queries(work);
  }

  // `scores` is the first row, indexed by position.
  void multiply_keys(const Work& work, Span keys, float* scores) const {
    for (int64_t first = keys.begin / kPanel * kPanel; first < keys.end; first += kPanel) {
      const Span columns = keys.within({first, first + kPanel});
      keys_in_place ? keys_by_queries(work, columns, scores + first) : queries_by_keys(work, columns, scores + first);
    }
    if (scaled_heads) apply_key_scales(work, keys, scores);
  }

  // How often `multiply_keys` calls `keep_busy`.
  int64_t key_steps(Span keys) const {
    const int64_t pieces = ceil_div(width, piece) + ceil_div(rope_width, piece);
    return keys_in_place ? 0 : 2 * pieces * ceil_div(keys.size(), kPanel);
  }

  void apply_key_scales(const Work& work, Span keys, float* scores) const {
    read_scales(key_scales, k, work, keys, width);
    const float* const scales = key_scales + in_chunk(keys.begin);
    for (int64_t row = 0; row < work.rows; ++row) {
      float* const products = scores + row * score_stride + keys.begin;
      write(products, keys.size(), [=](auto at) ATB_FORMULA { return at(products) * at(scales); });
    }
  }

  void queries_by_keys(const Work& work, Span keys, float* scores) const {
    const Operand queries{key_multiplier, query_buffer, query_bytes, work.rows, width};
    const Operand rotary{key_multiplier, query_buffer + rope_offset, query_bytes, work.rows, rope_width};
    multiply_panel(queries, k, work, keys, {scores, score_stride, false});
    if (k_rope) multiply_panel(rotary, k_rope, work, keys, {scores, score_stride, true});
  }

  // A wide head goes in pieces, each of which stays in L1.
  void multiply_panel(const Operand& queries, Tensor cache, const Work& work, Span keys, Sums sums) const {
    const std::byte* rows[kPanel];
    if (keys.size() < kPanel) std::fill_n(rows, kPanel, nullptr);
    const DType dtype = find_keys(rows, cache, work, keys, queries.depth);
    for (int64_t column = 0;; column += piece, sums.resume = true) {
      const Operand part = queries.part(column, piece);
      keep_busy();
      const Panel panel = transposed(rows, dtype, part.depth);
      keep_busy();
      multiply(part, panel, sums, fetched_by_tiles(cache, work) ? later_key(cache, work, keys, column) : nullptr);
      if (column + piece >= queries.depth) break;
      for (const std::byte*& row : rows) row += row ? piece * itemsize(dtype) : 0;
    }
  }

  // Wide keys are too many lines for the lookahead's steps. If they lie in one run, the tiles of a product ask for
  // them.
  bool fetched_by_tiles(Tensor cache, const Work& work) const {
    return cache.size(3) > piece && cache.stride(1) == cache.size(3) && work.rows > key_multiplier.tile_rows &&
           is_plain(cache);
  }

  // The start of this piece's share of the panel after the next, if there is one.
  const std::byte* later_key(Tensor cache, const Work& work, Span keys, int64_t column) const {
    const int64_t first = keys.begin / kPanel * kPanel;
    const Span later = work.keys.within({first + 2 * kPanel, first + 3 * kPanel});
    if (later.empty()) return nullptr;
    const int64_t key = later.begin + later.size() * column / cache.size(3);
    const std::byte* place = nullptr;
    for_pages(cache, work.sequence, work.kv_head, {key, key + 1}, [&](Span, Row row) { place = row.data; });
    return place;
  }

  // Points each of a panel's rows at the key that its position gives, or at an fp32 copy. Gives their type.
  DType find_keys(const std::byte** rows, Tensor cache, const Work& work, Span keys, int64_t depth) const {
    const bool as_it_lies = is_plain(cache) || scaled_heads;
    for_pages(cache, work.sequence, work.kv_head, keys, [&](Span run, Row row) {
      const int64_t first = run.begin % kPanel, step = row.bytes(cache.stride(1));
      note_places(rows + first, row.data, step, run.size());
      for (int64_t i = 0; i < run.size() && !as_it_lies; ++i) {
        float* const copy = widened_keys + (first + i) * depth;
        widen_head(copy, cache, row + i * cache.stride(1), 0, depth);
        rows[first + i] = as_row(copy).data;
      }
    });
    return as_it_lies ? cache.dtype() : DType::FLOAT32;
  }

  // Bytes are transposed four to a lane, and widened afterwards. The last lane may reach into the head's scale, whose
  // bytes then meet the zeros that follow a query.
  Panel transposed(const std::byte* const* rows, DType dtype, int64_t depth) const {
    if (dtype != DType::INT8) return transpose_into_panel(rows, dtype, depth, panel_buffer);
    const int64_t lines = ceil_div(depth, 4);
    const bool in_pairs = key_multiplier.dot != Dot::FLOAT32;
    transpose_into_panel(rows, DType::FLOAT32, lines, widened_keys);
    const float* line = widened_keys;
    float* panel = panel_buffer;
    for (int64_t i = 0; i < lines; ++i, line += kPanel, panel += (in_pairs ? 2 : 4) * kPanel) {
      ATB_UNROLL for (int64_t key = 0; key < kPanel; key += kLanes) {
        const Bits lanes = as_bits(load(line + key));
        const auto byte = [=](int n) ATB_FORMULA {
          return to_float(xsimd::bitwise_cast<int32_t>(lanes << (24 - 8 * n)) >> 24);
        };
        if (in_pairs) {
          ATB_UNROLL for (int n = 0; n < 2; ++n)
              store(panel + n * kPanel + key, as_pairs(byte(2 * n), byte(2 * n + 1)));
        } else {
          ATB_UNROLL for (int n = 0; n < 4; ++n) store(panel + n * kPanel + key, byte(n));
        }
      }
    }
    return {as_row(panel_buffer).data, in_pairs ? Format::BFLOAT16 : Format::FLOAT32};
  }

  // That of the queries from `first` on, in pairs of bf16. The rotary part follows the rest.
  float* query_panel(int64_t first) const { return query_panels + first * (width + rope_width) / 2; }

  void transpose_queries(const Work& work) const {
    for (int64_t first = 0; first < work.rows; first += kPanel) {
      const std::byte* rows[kPanel] = {};
      for (int64_t i = 0; i < std::min(kPanel, work.rows - first); ++i)
        rows[i] = query_buffer + (first + i) * query_bytes;
      transpose_into_panel(rows, DType::BFLOAT16, width + rope_width, query_panel(first));
    }
  }

  // The keys are multiplied where they lie. That leaves only the products to transpose, which are far fewer.
  void keys_by_queries(const Work& work, Span keys, float* scores) const {
    alignas(64) float products[kPanel][kPanel];
    if (keys.size() < kPanel) std::fill_n(&products[0][0], kPanel * kPanel, 0.f);
    for (int64_t first = 0; first < work.rows; first += kPanel) {
      const Panel queries{as_row(query_panel(first)).data, Format::BFLOAT16};
      const auto add = [&](Tensor cache, const Panel& panel, bool resume) {
        for_pages(cache, work.sequence, work.kv_head, keys, [&](Span run, Row row) {
          multiply({key_multiplier, row.data, row.bytes(cache.stride(1)), run.size(), cache.size(3)}, panel,
                   {products[run.begin % kPanel], kPanel, resume});
        });
      };
      add(k, queries, false);
      if (k_rope) add(k_rope, queries.from(width), true);
      store_turned(scores + first * score_stride, products, std::min(kPanel, work.rows - first));
    }
  }

  void store_turned(float* scores, const float (&products)[kPanel][kPanel], int64_t rows) const {
    for (int64_t row = 0; row < rows; row += kLanes) {
      for (int64_t key = 0; key < kPanel; key += kLanes) {
        Vec square[kLanes];
        ATB_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(products[key + i] + row);
        transpose(square);
        ATB_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (row + i < rows) store(scores + (row + i) * score_stride + key, square[i]);
        }
      }
    }
  }
};

}  // namespace atb
