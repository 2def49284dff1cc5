// The driver of every projection: finds a block's rows, walks its panels, and hands the sums to the epilogue.
#include <utility>

#include "common/checks.h"
#include "linear/epilogue.h"
#include "matmul/coded.h"
#include "matmul/matmul.h"

namespace atb {
namespace {

struct Range {
  int64_t begin, end;

  // Number `index` of `count` near-equal ranges, which are multiples of `grain`.
  static Range share(int64_t total, int64_t index, int64_t count, int64_t grain = 1) {
    const int64_t units = ceil_div(total, grain);
    return {units * index / count * grain, std::min(units * (index + 1) / count * grain, total)};
  }
};

// Groups that are multiplied at once, `gap` apart. Only a single row takes more than one.
struct Streams {
  int64_t first, count, gap;
};

struct Linear : Epilogue {
  const int64_t groups = ceil_div(columns, kPanel), slabs = std::max<int64_t>(ceil_div(depth, slab), 1);
  const CodedWeight coded{weight.row().data, format, decoding, matrices * groups * parts, depth};

  Fault check(Block) const { return check_indices("experts", experts, matrices); }

  void run(Block block) const {
    if (finish_blocks) return run_slabs(block);
    const int64_t row_block = block.index / column_blocks;
    const Range mine = Range::share(groups, block.index % column_blocks, column_blocks, grain);
    if (experts) return run_expert(expert_of(row_block), mine);
    Rows rows = dense_rows(row_block);
    if (live) keep_live(rows, mine);
    if (rows.count) project(rows, mine, block.previous >= 0 && block.previous / column_blocks == row_block);
  }

  // `again` if the scratch may still hold the activations of these rows.
  void project(const Rows& rows, Range mine, bool again) const {
    const bool whole = rows.count <= whole_rows;
    const int64_t span = whole ? slabs : 1;
    for (int64_t first = 0; first < slabs; first += span) {
      const Operand a = operand(rows, first * slab, whole, again && whole);
      for_streams(rows, mine, [&](Streams streams) {
        const int64_t size = rows.count * streams.count * kPanel;
        float* const sums = totals + (whole ? 0 : (streams.first - mine.begin) * parts * size);
        for (int64_t part = 0; part < parts; ++part) {
          for (int64_t s = first; s < first + span; ++s) {
            float* const total = sums + part * size;
            multiply_slab(a.part((s - first) * slab, slab), rows, streams, part, s, whole, s ? slab_sums : total);
            if (s) add(total, slab_sums, size);
          }
        }
        for (int64_t i = 0; i < streams.count && first + span == slabs; ++i) {
          store_group(rows, streams.first + i * streams.gap, {sums + i * kPanel, size});
        }
      });
    }
  }

  // Each stream runs on through its own share of the groups.
  template <class Body>
  ATB_INLINE void for_streams(const Rows& rows, Range mine, Body body) const {
    const int64_t count = rows.count == 1 && format != Format::NONE ? streams_for(multiplier, format) : 1;
    const int64_t each = (mine.end - mine.begin) / count;
    for (int64_t i = 0; i < each; ++i) body(Streams{mine.begin + i, count, each});
    for (int64_t group = mine.begin + each * count; group < mine.end; ++group) body(Streams{group, 1, 0});
  }

  // `onward` if the next slab of the same panel is read next, and not this slab of the next panel.
  void multiply_slab(const Operand& a, const Rows& rows, Streams streams, int64_t part, int64_t s, bool onward,
                     float* sums) const {
    const Sums target{sums, kPanel, false, integers};
    if (format == Format::NONE) {
      return multiply(a, plain_panel(rows.matrix, streams.first, part, s * slab, a.depth), target);
    }
    Panel panels[kMaxStreams];
    const int64_t first = (rows.matrix * groups + streams.first) * parts + part, gap = streams.gap * parts;
    const bool fetches = span_of(format) && streams.count > 1 && onward;  // the next factors, as the tile goes
    for (int64_t i = 0, index = first; i < streams.count; ++i, index += gap) {
      panels[i] = span_of(format) ? coded.panel(index, s * slab, a.depth, factor_buffer + i * factor_stride, fetches)
                                  : Panel::packed(weight.row().data, format, depth, index).from(s * slab);
    }
    if (streams.count > 1) {
      const Fetch factors = fetches ? coded.next_factors(first, s * slab, a.depth) : Fetch{panels->data, 0};
      return multiply_streams(a, panels, target, factors, fetches ? gap * decoding.factor_bytes : 0);
    }
    const int64_t to_next = onward ? steps_in(format, a.depth) * panels->step_bytes : panel_bytes_of(format, depth);
    multiply(a, *panels, target, panels->data + to_next);
  }

  Panel plain_panel(int64_t matrix, int64_t group, int64_t part, int64_t k, int64_t n) const {
    const int64_t first = part * columns + group * kPanel, width = std::min(kPanel, columns - group * kPanel);
    if (weight.stride(2) != 1) {
      const Row start = weight.row(matrix, first, k);
      const auto row = [&](int64_t i) { return start + i * weight.stride(2); };
      return stack_into_panel(row, n, start.dtype, width, panel_buffer);
    }
    const std::byte* rows[kPanel] = {};
    for (int64_t j = 0; j < width; ++j) rows[j] = weight.row(matrix, first + j, k).data;
    return transpose_into_panel(rows, weight.dtype(), n, panel_buffer);
  }

  // The rows' activations from k on: all of them, or one slab.
  Operand operand(const Rows& rows, int64_t k, bool whole, bool ready) const {
    const int64_t n = whole ? depth : std::min(slab, depth - k), row_bytes = whole ? whole_row_bytes : slab_row_bytes;
    for (int64_t r = 0; r < rows.count && !ready; ++r) {
      const Row source = experts ? x.row(chosen[r] / x.size(1), chosen[r] % x.size(1)) : x.row(rows.batch, chosen[r]);
      prepare(multiplier.dot, activations + r * row_bytes, source + k, n);
    }
    return {multiplier, activations, row_bytes, rows.count, n};
  }

  void add(float* total, const float* sums, int64_t n) const {
    write(total, n, [=, whole = integers](auto at) ATB_FORMULA {
      return whole ? as_floats(as_bits(at(total)) + as_bits(at(sums))) : at(total) + at(sums);
    });
  }

  Rows dense_rows(int64_t row_block) const {
    const int64_t row_blocks = ceil_div(x.size(1), block_rows), batch = row_block / row_blocks;
    const int64_t first = row_block % row_blocks * block_rows, count = std::min(block_rows, x.size(1) - first);
    for (int64_t r = 0; r < count; ++r) chosen[r] = first + r;
    return {batch, batch, count};
  }

  void keep_live(Rows& rows, Range mine) const {
    const int64_t first = mine.begin * kPanel, width = std::min(mine.end * kPanel, columns) - first;
    const int64_t count = std::exchange(rows.count, 0);
    for (int64_t r = 0; r < count; ++r) {
      if (*live.row(rows.batch, chosen[r]).as<uint8_t>()) {
        chosen[rows.count++] = chosen[r];
      } else if (width > 0) {
        write_zeros(out.row(rows.batch, chosen[r], first), width);
      }
    }
  }

  // An expert that nobody chose is not read.
  void run_expert(int64_t expert, Range mine) const {
    Rows rows{0, expert, 0};
    const int64_t tokens = expert < 0 ? 0 : experts.size(0), width = experts.size(1), step = experts.stride(1);
    visit_integers(experts.row(), [&]<class T>(const T* ids) {
      for (int64_t t = 0; t < tokens; ++t, ids += experts.stride(0)) {
        for (int64_t c = 0; c < width; ++c) {
          if (int64_t(ids[c * step]) != expert) continue;
          chosen[rows.count++] = t * width + c;
          if (rows.count == block_rows) project(rows, mine, false), rows.count = 0;
        }
      }
    });
    if (rows.count) project(rows, mine, false);
  }

  // With fewer choices than experts, the blocks go by choice: an expert's first choice serves all, the rest get -1.
  int64_t expert_of(int64_t slot) const {
    const int64_t width = experts.size(1);
    if (experts.size(0) * width >= matrices) return slot;
    const int64_t expert = experts.integer(slot / width, slot % width);
    for (int64_t i = 0; i < slot; ++i) {
      if (experts.integer(i / width, i % width) == expert) return -1;
    }
    return expert;
  }

  // Where the groups are too few for the cores, blocks leave the sums of single slabs in the workspace.
  void run_slabs(const Block& block) const {
    const Rows rows = dense_rows(0);
    const Range mine = Range::share(slabs * groups, block.index, blocks);
    const int64_t size = rows.count * kPanel;
    for (int64_t s = mine.begin / groups; s * groups < mine.end; ++s) {
      const Operand a = operand(rows, s * slab, false, false);
      const Range within{std::max<int64_t>(mine.begin - s * groups, 0), std::min(mine.end - s * groups, groups)};
      for_streams(rows, within, [&](Streams streams) {
        for (int64_t part = 0; part < parts; ++part) {
          multiply_slab(a, rows, streams, part, s, false, slab_sums);
          for (int64_t i = 0; i < streams.count; ++i) {
            std::copy_n(slab_sums + i * size, size,
                        shared_sums(block, streams.first + i * streams.gap, s) + part * size);
          }
        }
      });
    }
  }

  void finish(Block block) const {
    const Rows rows = dense_rows(0);
    const Range mine = Range::share(groups, block.index, finish_blocks);
    const int64_t size = rows.count * kPanel;
    for (int64_t group = mine.begin; group < mine.end; ++group) {
      std::copy_n(shared_sums(block, group, 0), parts * size, totals);
      for (int64_t s = 1; s < slabs; ++s) add(totals, shared_sums(block, group, s), parts * size);
      store_group(rows, group, {totals, size});
    }
  }

  float* shared_sums(const Block& block, int64_t group, int64_t s) const {
    return reinterpret_cast<float*>(block.workspace) + (group * slabs + s) * parts * block_rows * kPanel;
  }
};

Registered<Linear> registered;

}  // namespace
}  // namespace atb
