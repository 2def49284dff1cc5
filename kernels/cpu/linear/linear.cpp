// out = activation(x @ weight^T * scales + bias) + residual.
#include "tiling/linear.h"

#include "common/functions.h"
#include "matmul/matmul.h"

namespace atb {
namespace {

struct Linear : LinearArguments {
  const int64_t groups = ceil_div(columns, kPanel), panels_per_group = swiglu ? 2 : 1;

  void run(Block block) const { packed&& x.size(1) == 1 ? run_one_row(block) : run_rows(block); }

  void run_one_row(Block& block) const {
    const int64_t first = block.index * block_groups, count = std::min(block_groups, groups - first);
    const Operand a = activations(0, 0, 1, 0, x_buffer);
    const Row panel = weight.row(first * panels_per_group);
    multiply_row(a, Panel::packed(panel), panel.bytes(weight.stride(0)), count * panels_per_group, all_sums);
    for (int64_t g = 0; g < count; ++g)
      store_group(0, 0, 1, (first + g) * kPanel, all_sums + g * panels_per_group * kPanel);
  }

  void run_rows(Block& block) const {
    const int64_t column_blocks = ceil_div(groups, block_groups), row_blocks = ceil_div(x.size(1), block_rows);
    const int64_t b = block.index / column_blocks / row_blocks;
    const int64_t first_row = block.index / column_blocks % row_blocks * block_rows;
    const int64_t rows = std::min(block_rows, x.size(1) - first_row);
    const int64_t first_group = block.index % column_blocks * block_groups;
    const int64_t end_group = std::min(first_group + block_groups, groups);

    const int64_t group_size = block_rows * kPanel * panels_per_group, kept = slab < depth ? group_size : 0;

    for (int64_t k = 0; k < std::max<int64_t>(depth, 1); k += slab) {
      const Operand a = activations(b, first_row, rows, k, x_buffer);
      for (int64_t group = first_group; group < end_group; ++group) {
        float* const sums = all_sums + (group - first_group) * kept;
        for (int64_t part = 0; part < panels_per_group; ++part) {
          const Sums target{sums + part * kPanel, panels_per_group * kPanel, k > 0};
          if (packed) {
            const int64_t p = group * panels_per_group + part;
            multiply(a, packed_panel(p, k), target, upcoming(p, k, first_group, end_group));
          } else {
            multiply(a, plain_panel(b, group, part, k, a.depth, panel_buffer), target);
          }
        }
        if (k + slab >= depth) store_group(b, first_row, rows, group * kPanel, sums);
      }
    }
  }

  // One slab of the block's rows. The odd stride keeps them out of one another's cache sets.
  Operand activations(int64_t b, int64_t first_row, int64_t rows, int64_t k, float* buffer) const {
    const int64_t n = std::min(slab, depth - k), stride = slab + 16;
    if (x.dtype() == DType::Q16) return {(x.row(b, first_row) + k).data, x.stride(1), rows, n};
    for (int64_t r = 0; r < rows; ++r) {
      widen_into(buffer + r * stride, x.row(b, first_row + r, k), n);
      buffer[r * stride + n] = 0;
    }
    return Operand::floats(buffer, stride, rows, n);
  }

  Panel packed_panel(int64_t p, int64_t k) const { return Panel::packed(weight.row(p)).from(k); }

  // The panel that this block reads after panel p, or p itself at the very end.
  const std::byte* upcoming(int64_t p, int64_t k, int64_t first_group, int64_t end_group) const {
    if (p + 1 < end_group * panels_per_group) return packed_panel(p + 1, k).data;
    return (k + slab < depth ? packed_panel(first_group * panels_per_group, k + slab) : packed_panel(p, k)).data;
  }

  Panel plain_panel(int64_t b, int64_t group, int64_t part, int64_t k, int64_t n, float* buffer) const {
    const int64_t first = part * columns + group * kPanel, width = std::min(kPanel, columns - group * kPanel);
    if (weight.stride(2) == 1) {
      const std::byte* rows[kPanel] = {};
      for (int64_t j = 0; j < width; ++j) rows[j] = weight.row(b, first + j, k).data;
      return transpose_into_panel(rows, weight.dtype(), n, buffer);
    }
    for (int64_t i = 0; i < n; ++i) {
      widen_into(buffer + i * kPanel, weight.row(b, first, k + i), width);
      std::fill(buffer + i * kPanel + width, buffer + (i + 1) * kPanel, 0.f);
    }
    return Panel::packed(as_row(buffer));
  }

  void store_group(int64_t b, int64_t first_row, int64_t rows, int64_t column, float* sums) const {
    const int64_t n = std::min(kPanel, columns - column), stride = panels_per_group * kPanel;
    float buffer[kPanel];
    for (int64_t part = 0; part < panels_per_group && (scales || bias); ++part) {
      const float* const scale = scales.row(part * columns + column).as<float>();
      const float* const shift = widen(bias.row(b, part * columns + column), n, buffer);
      for (float* row = sums + part * kPanel; row < sums + rows * stride; row += stride) {
        write(row, n, [=](auto at) ATB_FORMULA {
          const Vec scaled = scale ? at(row) * at(scale) : at(row);
          return shift ? scaled + at(shift) : scaled;
        });
      }
    }
    for (int64_t r = 0; r < rows; ++r) {
      const float* const row = sums + r * stride;
      const float* const skip = widen(residual.row(b, first_row + r, column), n, buffer);
      write(out.row(b, first_row + r) + column, n, [=, gated = swiglu](auto at) ATB_FORMULA {
        const Vec y = gated ? silu(at(row)) * at(row + kPanel) : at(row);
        return skip ? y + at(skip) : y;
      });
    }
  }
};

Registered<Linear> registered;

}  // namespace
}  // namespace atb
