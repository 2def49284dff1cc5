// For each token: S = decay * S + outer(k, delta), where delta = beta * (v - decay * k S); out = q S.
//
// A strip of the columns of S goes through a chunk of tokens while it is in L1, in one pass for each token. That pass
// also sums the next token's k S. Every sum runs down the rows in order, so a prompt and single tokens give equal bits.
#include "tiling/gated_delta_rule.h"

#include <cmath>

#include "recurrent/sequences.h"

namespace atb {
namespace {

constexpr int kVectors = 4;
constexpr int64_t kStrip = kVectors * kLanes;

using Sums = std::array<Vec, kVectors>;
using Strip = Strided<float>;

ATB_INLINE Sums zeros() { return {0.f, 0.f, 0.f, 0.f}; }

// A strip's first and last passes each ask memory for half as much of the next item's state, so that it never idles.
ATB_INLINE void fetch_half_row(const float* ahead, int64_t i) {
  ATB_UNROLL for (int64_t j = 0; j < kStrip / 2; j += 16) __builtin_prefetch(ahead + i * kStrip / 2 + j, 0, 2);
}

// k S.
ATB_INLINE Sums recall(Strip state, const float* k, const float* ahead) {
  Sums recalled = zeros();
  for (int64_t i = 0; i < state.count; ++i) {
    fetch_half_row(ahead, i);
    ATB_UNROLL for (int j = 0; j < kVectors; ++j) recalled[j] =
        fma(Vec(k[i]), load(state[i] + j * kLanes), recalled[j]);
  }
  return recalled;
}

struct Token {
  const float *q, *k;
  float decay, beta;
  float* values;  // v, which the result replaces
};

// Takes this token's k S. Calls also(i, j, s) with each new vector of S, for what else can be done in the same pass.
template <class Also>
ATB_INLINE void advance(Strip from, Strip to, const Token token, const Sums& recalled, Also also) {
  const Vec decay(token.decay);
  Sums delta, result = zeros();
  ATB_UNROLL for (int j = 0; j < kVectors; ++j) {
    delta[j] = token.beta * fnma(decay, recalled[j], load(token.values + j * kLanes));
  }
  for (int64_t i = 0; i < from.count; ++i) {
    const Vec q(token.q[i]), k(token.k[i]);
    Sums row;
    ATB_UNROLL for (int j = 0; j < kVectors; ++j) {
      row[j] = fma(k, delta[j], decay * load(from[i] + j * kLanes));
      result[j] = fma(q, row[j], result[j]);
      also(i, j, row[j]);
    }
    ATB_UNROLL for (int j = 0; j < kVectors; ++j) store(to[i] + j * kLanes, row[j]);
  }
  ATB_UNROLL for (int j = 0; j < kVectors; ++j) store(token.values + j * kLanes, result[j]);
}

float softplus(float x) { return std::max(x, 0.f) + std::log1p(std::exp(-std::abs(x))); }

// What a smaller decay leaves is far below any rounding, and soon subnormal, which some processors are slow at.
constexpr float kLeastLogDecay = -50.f;

struct Item {
  RecurrentSequence sequence;
  int64_t head, column, columns;
};

struct GatedDeltaRule : GatedDeltaRuleArguments {
  const RecurrentSequences sequences{query_start_loc, seq_lens, state_ids, v.size(0)};
  const int64_t depth = k.size(2), value_stride = round_up(part, kStrip);

  Fault check(Block) const { return sequences.check(state.size(0), sorted_ids); }

  // Sequences come fastest, so that each block gets a like share of the long ones.
  Item item_at(int64_t index) const {
    const int64_t parts = ceil_div(v.size(2), part), rest = index / sequences.count(), column = rest % parts * part;
    return {sequences[index % sequences.count()], rest / parts, column, std::min(part, v.size(2) - column)};
  }

  Strip home_of(const Item& item) const {
    return {state.row(item.sequence.row, item.head, 0, item.column).as<float>(), state.stride(2), depth};
  }

  void run(Block block) const {
    for (const int64_t index : block.items(tiling)) {
      const Item item = item_at(index), next = item_at(std::min(index + 1, block.items(tiling).back()));
      if (item.sequence.has_work()) run_item(item, home_of(next.sequence.has_work() ? next : item).first);
      for (const int64_t t : item.sequence.idle_tokens()) write_zeros(out.row(t, item.head, item.column), item.columns);
    }
  }

  void run_item(const Item& item, const float* next_state) const {
    const RecurrentSequence& sequence = item.sequence;
    for (int64_t first = sequence.first; first < sequence.end; first += chunk) {
      const int64_t count = std::min(chunk, sequence.end - first);
      prepare(item, first, count);
      const bool fresh = sequence.fresh && first == sequence.first;
      for (int64_t column = 0; column < item.columns; column += kStrip) {
        const int64_t columns = std::min(kStrip, item.columns - column);
        run_strip(home_of(item) + column, columns, fresh, values + column, count, next_state + column * depth);
      }
      for (int64_t t = 0; t < count; ++t) {
        narrow(out.row(first + t, item.head, item.column), values + t * value_stride, item.columns);
      }
    }
  }

  void prepare(const Item& item, int64_t first, int64_t count) const {
    const int64_t head = item.head, key_head = head / (v.size(1) / k.size(1));
    const float rate = std::exp(first_value(a_log.row(head))), shift = first_value(dt_bias.row(head));
    for (int64_t t = 0; t < count; ++t) {
      if (const int64_t later = first + t + 2; later < item.sequence.end) {
        prefetch(q.row(later, key_head), depth), prefetch(k.row(later, key_head), depth);
        prefetch(v.row(later, head, item.column), item.columns);
      }
      normalize(queries + t * depth, q.row(first + t, key_head), scale);
      normalize(keys + t * depth, k.row(first + t, key_head), 1.f);
      widen_into(values + t * value_stride, v.row(first + t, head, item.column), item.columns);
      std::fill(values + t * value_stride + item.columns, values + (t + 1) * value_stride, 0.f);
      const float log_decay = -rate * softplus(first_value(a.row(first + t, head)) + shift);
      decays[t] = log_decay < kLeastLogDecay ? 0.f : std::exp(log_decay);
      betas[t] = max_beta / (1 + std::exp(-first_value(b.row(first + t, head))));
    }
  }

  void normalize(float* result, Row row, float length) const {
    const float* const x = widen(row, depth, result);
    const float factor = length / std::sqrt(sum(depth, [=](auto at) ATB_FORMULA { return at(x) * at(x); }) + eps);
    write(result, depth, [=](auto at) ATB_FORMULA { return at(x) * factor; });
  }

  // In the state, a strip's rows lie too far apart to share L1. So it stays in scratch from the first pass to the last.
  void run_strip(Strip home, int64_t columns, bool fresh, float* v, int64_t count, const float* ahead) const {
    const Strip near{strip, kStrip, depth};
    const bool whole = columns == kStrip;
    if (fresh || !whole) std::fill_n(strip, depth * kStrip, 0.f);
    if (!fresh && !whole) copy(near, home, columns);
    Strip from = fresh || !whole ? near : home;
    Sums recalled = recall(from, keys, ahead);
    const auto token = [&](int64_t t) {
      return Token{queries + t * depth, keys + t * depth, decays[t], betas[t], v + t * value_stride};
    };
    for (int64_t t = 0; t + 1 < count; ++t, from = near) {
      Sums next = zeros();
      advance(from, near, token(t), recalled,
              [&, k = token(t + 1).k](int64_t i, int j, Vec s) ATB_FORMULA { next[j] = fma(Vec(k[i]), s, next[j]); });
      recalled = next;
    }
    advance(from, whole ? home : near, token(count - 1), recalled, [&](int64_t i, int j, Vec) ATB_FORMULA {
      if (j == 0) fetch_half_row(ahead, depth + i);
    });
    if (!whole) copy(home, near, columns);
  }

  static void copy(Strip to, Strip from, int64_t columns) {
    for (int64_t i = 0; i < to.count; ++i) std::copy_n(from[i], columns, to[i]);
  }
};

Registered<GatedDeltaRule> registered;

}  // namespace
}  // namespace atb
