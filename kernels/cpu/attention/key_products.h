// scores = q @ k^T + q_rope @ k_rope^T. One side has to be transposed into panels: the keys, or else the queries.
#pragma once

#include "attention/work.h"
#include "matmul/matmul.h"

namespace atb {

struct KeyProducts : AttentionWork {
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
    if (keys_in_place) transpose_queries(work);
  }

  // `scores` is the first row, indexed by position.
  void multiply_keys(const Work& work, Span keys, float* scores) const {
    const bool latent = v.row().data == k.row().data;
    for (int64_t first = keys.begin / kPanel * kPanel; first < keys.end; first += kPanel) {
      const Span columns = keys.within({first, first + kPanel});
      if (!latent) fetch(v, work, columns);
      keys_in_place ? keys_by_queries(work, columns, scores + first) : queries_by_keys(work, columns, scores + first);
    }
  }

  void queries_by_keys(const Work& work, Span keys, float* scores) const {
    const Operand queries{key_multiplier, query_buffer, query_bytes, work.rows, width};
    const Operand rotary{key_multiplier, query_buffer + rope_offset, query_bytes, work.rows, rope_width};
    multiply_panel(queries, k, work, keys, {scores, score_stride, false});
    if (k_rope) multiply_panel(rotary, k_rope, work, keys, {scores, score_stride, true});
  }

  // A wide head goes in pieces, each of which stays in L1. Memory brings later keys meanwhile: through the tiles if
  // they lie in one run and several tiles share the work, as a burst of requests would stall the core.
  void multiply_panel(const Operand& queries, Tensor cache, const Work& work, Span keys, Sums sums) const {
    const std::byte* rows[kPanel] = {};
    const DType dtype = find_keys(rows, cache, work, keys, queries.depth);
    const int64_t first = keys.begin / kPanel * kPanel;
    const Span later = work.keys.within({first + 2 * kPanel, first + 3 * kPanel});
    const bool by_tiles = work.rows > key_multiplier.tile_rows && cache.stride(1) == queries.depth && queries.depth;
    for (int64_t column = 0;; column += piece, sums.resume = true) {
      const Operand part = queries.part(column, piece);
      const std::byte* upcoming = nullptr;
      if (by_tiles && !later.empty()) {
        const int64_t key = later.begin + later.size() * column / queries.depth;
        for_pages(cache, work.sequence, work.kv_head, {key, key + 1}, [&](Span, Row row) { upcoming = row.data; });
      }
      multiply(part, transpose_into_panel(rows, dtype, part.depth, key_panel), sums, upcoming);
      if (column + piece >= queries.depth) break;
      for (const std::byte*& row : rows) row += row ? piece * itemsize(dtype) : 0;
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

  // That of the queries from `first` on, in pairs of bf16. The rotary part follows the rest.
  float* query_panel(int64_t first) const { return key_panel + first * (width + rope_width) / 2; }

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
