// out[t, c] = activation(x[t, c] @ weight[experts[t, c]]^T * scales). An expert that nobody chose is not read.
#include "tiling/grouped_linear.h"

#include <span>

#include "common/checks.h"
#include "common/functions.h"
#include "matmul/matmul.h"

namespace atb {
namespace {

struct Choice {
  int64_t token, place;
};

// A block's share of one expert's weight.
struct Share {
  int64_t expert, first_group, end_group;
};

struct GroupedLinear : GroupedLinearArguments {
  const int64_t groups = ceil_div(columns, kPanel), panels_per_group = swiglu ? 2 : 1;
  const int64_t group_width = panels_per_group * kPanel;

  Fault check(Block) const { return check_indices("experts", experts, weight.size(0)); }

  void run(Block block) const {
    const int64_t column_blocks = ceil_div(groups, block_groups);
    const int64_t first_group = block.index % column_blocks * block_groups;
    Choice* const chosen = reinterpret_cast<Choice*>(choice_buffer);
    const Share share{expert_of(block.index / column_blocks), first_group,
                      std::min(first_group + block_groups, groups)};
    Choice* end = chosen;
    for (int64_t t = 0; t < experts.size(0); ++t) {
      for (int64_t c = 0; c < experts.size(1); ++c) {
        if (experts.integer(t, c) == share.expert) *end++ = {t, c};
        if (end == chosen + block_rows) project({chosen, end}, share), end = chosen;
      }
    }
    if (end > chosen) project({chosen, end}, share);
  }

  // With fewer choices than experts, the blocks go by choice: an expert's first choice serves all, the rest get -1.
  int64_t expert_of(int64_t slot) const {
    const int64_t width = experts.size(1);
    if (experts.size(0) * width >= weight.size(0)) return slot;
    const int64_t expert = experts.integer(slot / width, slot % width);
    for (int64_t i = 0; i < slot; ++i) {
      if (experts.integer(i / width, i % width) == expert) return -1;
    }
    return expert;
  }

  void project(std::span<const Choice> rows, const Share& share) const {
    const int64_t step = std::ssize(rows) <= kTileRows ? short_slab : slab;
    for (int64_t k = 0; k < std::max<int64_t>(depth, 1); k += step) {
      const Operand a = activations(rows, k, step, x_buffer);
      const bool last = k + step >= depth;
      for (int64_t group = share.first_group; group < share.end_group; ++group) {
        float* const sums = all_sums + (step < depth ? (group - share.first_group) * a.rows * group_width : 0);
        for (int64_t part = 0; part < panels_per_group; ++part) {
          const Sums target{sums + part * kPanel, group_width, k > 0};
          if (packed) {
            const int64_t p = group * panels_per_group + part;
            multiply(a, packed_panel(share, p, k), target, upcoming(share, p, k, last ? k : k + step));
          } else {
            multiply(a, plain_panel(share, group, part, k, a.depth), target);
          }
        }
        if (last) store_group(rows, share.expert, group * kPanel, sums);
      }
    }
  }

  // Gathers one slab of the rows. The odd stride keeps them out of one another's cache sets.
  Operand activations(std::span<const Choice> rows, int64_t k, int64_t step, float* buffer) const {
    const int64_t n = std::min(step, depth - k), stride = step + 16;
    for (float* row = buffer; const auto [t, c] : rows) {
      if (const Row source = x.row(t, c) + k; x.dtype() == DType::Q16) {
        std::memcpy(row, source.data, source.bytes(n));
      } else {
        widen_into(row, source, n);
        row[n] = 0;
      }
      row += stride;
    }
    return Operand::floats(buffer, stride, std::ssize(rows), n);
  }

  Panel packed_panel(const Share& share, int64_t p, int64_t k) const {
    return Panel::packed(weight.row(share.expert, p)).from(k);
  }

  // The panel that this block reads after panel p.
  const std::byte* upcoming(const Share& share, int64_t p, int64_t k, int64_t next_k) const {
    if (p + 1 < share.end_group * panels_per_group) return packed_panel(share, p + 1, k).data;
    return packed_panel(share, next_k > k ? share.first_group * panels_per_group : p, next_k).data;
  }

  Panel plain_panel(const Share& share, int64_t group, int64_t part, int64_t k, int64_t n) const {
    const std::byte* rows[kPanel] = {};
    for (int64_t j = 0; j < std::min(kPanel, columns - group * kPanel); ++j) {
      rows[j] = weight.row(share.expert, part * columns + group * kPanel + j, k).data;
    }
    return transpose_into_panel(rows, weight.dtype(), n, panel_buffer);
  }

  void store_group(std::span<const Choice> rows, int64_t expert, int64_t column, const float* sums) const {
    const int64_t n = std::min(kPanel, columns - column);
    const float* const scale = scales.row(expert, column).as<float>();
    for (const auto [t, c] : rows) {
      write(out.row(t, c) + column, n, [=, gated = swiglu, up = columns](auto at) ATB_FORMULA {
        const Vec y = scale ? at(sums) * at(scale) : at(sums);
        if (!gated) return y;
        return silu(y) * (scale ? at(sums + kPanel) * at(scale + up) : at(sums + kPanel));
      });
      sums += group_width;
    }
  }
};

Registered<GroupedLinear> registered;

}  // namespace
}  // namespace atb
