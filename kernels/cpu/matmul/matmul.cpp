#include "matmul/matmul.h"

#include "matmul/microkernel.h"

namespace atb {
namespace {

// An unpacked piece of a panel stays in L1, beside the rows that stream past it.
constexpr int64_t kUnpackedBytes = 16 << 10;

// Covers the rows with tiles, which share the fetching of what comes next, so that memory is busy throughout.
void run_tiles(const Microkernel& kernel, const Operand& a, const Panel& panel, const Sums& sums, Fetch next) {
  if (kernel.many_rows && a.rows >= kManyRows) return kernel.many_rows(a, panel, sums, next);
  const int64_t most = std::min(kernel.tile_rows, a.multiplier.tile_rows);
  int64_t tiles = a.rows <= most ? 1 : small_ceil_div(a.rows, most);
  Tile tile{static_cast<const std::byte*>(a.data),
            a.row_bytes,
            &panel,
            steps_in(panel.format, a.depth),
            0,
            sums,
            next.start,
            0};
  if (next.bytes && tile.steps) {
    const int64_t passes = tiles * small_ceil_div(kPanel, kernel.by_rows[std::min(a.rows, most) - 1].columns);
    tile.ahead_bytes = small_ceil_div(next.bytes, passes * tile.steps);
  }
  for (int64_t left = a.rows; left > 0; --tiles) {
    const int64_t rows = tiles == 1 ? left : left == tiles * most ? most : small_ceil_div(left, tiles);
    const auto [run, columns] = kernel.by_rows[rows - 1];
    for (tile.column = 0; tile.column < kPanel; tile.column += columns) {
      run(tile);
      tile.ahead += tile.steps * tile.ahead_bytes;
    }
    left -= rows, tile.a += rows * a.row_bytes, tile.sums.data += rows * sums.stride;
  }
}

void unpack_and_multiply(const Microkernel& kernel, const Operand& a, Panel panel, Sums sums,
                         const std::byte* upcoming) {
  alignas(64) std::byte buffer[kUnpackedBytes];
  const Microkernel& after = microkernel(a.multiplier, kernel.unpacked);
  const int64_t piece = uint32_t{kUnpackedBytes} / uint32_t(step_bytes_of(kernel.unpacked)) * step_of(kernel.unpacked);
  for (int64_t k = 0; k < a.depth; k += piece, sums.resume = true) {
    const Operand part = a.part(k, piece);
    kernel.unpack(panel, steps_in(panel.format, part.depth), buffer);
    const Panel rest = panel.from(part.depth);
    // The lead is one piece, also across the end of a panel.
    const int64_t bytes = upcoming ? steps_in(panel.format, piece) * panel.step_bytes : 0;
    const Panel unpacked{
        .data = buffer, .format = kernel.unpacked, .scales = panel.scales, .to_offsets = panel.to_offsets};
    run_tiles(after, part, unpacked, sums, {k + piece < a.depth ? rest.data : upcoming, bytes});
    panel = rest;
  }
}

}  // namespace

const Microkernel& microkernel(const Multiplier& multiplier, Format format) {
  const Microkernels& table = (span_of(format) ? microkernels_of_codes : microkernels_of_values)(multiplier.plain);
  const Microkernel& kernel = table[int(format)][int(multiplier.dot)];
  if (!kernel.streams) __builtin_trap();  // the processor's row names a dot product that this library lacks
  return kernel;
}

void multiply(const Operand& a, const Panel& panel, const Sums& sums, const std::byte* upcoming) {
  if (!a.rows) return;
  const Microkernel& kernel = microkernel(a.multiplier, panel.format);
  if (kernel.whole) return kernel.whole(a, panel, sums, upcoming);
  if (a.rows > kernel.direct_rows && a.depth) return unpack_and_multiply(kernel, a, panel, sums, upcoming);
  if (!upcoming) return run_tiles(kernel, a, panel, sums, {panel.data, 0});
  const bool one_pass = a.rows <= kernel.tile_rows && kernel.by_rows[a.rows - 1].columns == kPanel;
  const int64_t bytes = steps_in(panel.format, a.depth) * panel.step_bytes;
  run_tiles(kernel, a, panel, sums, {one_pass ? panel.data + kStreamLead : upcoming, bytes});
}

int64_t streams_for(const Multiplier& multiplier, Format format) { return microkernel(multiplier, format).streams; }

void multiply_streams(const Operand& a, const Panel* panels, const Sums& sums, Fetch factors, int64_t gap) {
  const auto* const row = static_cast<const std::byte*>(a.data);
  const Format format = panels->format;
  const int64_t steps = steps_in(format, a.depth), each = factors.bytes ? small_ceil_div(factors.bytes, steps) : 0;
  microkernel(a.multiplier, format).stream({row, 0, panels, steps, 0, sums, factors.start, each, gap});
}

}  // namespace atb
