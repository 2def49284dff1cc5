// lines[i] = the bits that `moves` takes from a period's words, for all the columns of a panel at once.
#include "tiling/pack_codes.h"

#include <span>

#include "linear/panel_rows.h"

namespace atb {
namespace {

struct Move {
  uint32_t word, rotation, mask, line;
};

struct PackCodes : PackCodesArguments {
  const int64_t steps = steps_in(format, depth), step_bytes = step_bytes_of(format);

  void run(Block block) const {
    for (const int64_t p : block.items(tiling)) {
      for (int64_t step = 0, byte = 0; step < steps; step += period_steps, byte += period_bytes) {
        read_period(p, byte);
        move_bits();
        if (format == Format::FLOAT8) put_even_codes_first();
        std::copy_n(lines, std::min(period_steps, steps - step) * step_bytes,
                    out.row((p * steps + step) * step_bytes).data);
      }
    }
  }

  void read_period(int64_t p, int64_t first) const {
    const int64_t count = std::min(period_bytes, data.size(3) - first);
    const std::byte* rows[kPanel];
    find_panel_rows(rows, data, p, first);
    if (count < period_bytes) std::fill_n(words, period_bytes / 4 * kPanel, 0.f);
    transpose_into_panel(rows, DType::INT8, count, words);
    for (int64_t j = 0; j < kPanel; ++j) prefetch({const_cast<std::byte*>(rows[j]) + count, DType::INT8}, count);
  }

  void move_bits() const {
    float* const result = reinterpret_cast<float*>(lines);
    std::fill_n(reinterpret_cast<uint32_t*>(lines), period_steps * step_bytes / 4, uint32_t(flip));
    for (const Move move : std::span(moves.row().as<Move>(), moves.size(0))) {
      float* const line = result + move.line * kPanel;
      write(line, kPanel, [=, source = words + move.word * kPanel](auto at) ATB_FORMULA {
        const Bits word = as_bits(at(source)), turned = word << move.rotation | word >> (-move.rotation & 31);
        return at(line) ^ as_floats(turned & move.mask);
      });
    }
  }

  void put_even_codes_first() const {
    constexpr int64_t kHalfLine = 2 * kPanel;
    for (std::byte *line = lines, *const end = lines + period_steps * step_bytes; line < end; line += 2 * kHalfLine) {
      uint16_t pairs[kHalfLine];
      std::memcpy(pairs, line, sizeof pairs);
#pragma omp simd
      for (int64_t i = 0; i < kHalfLine; ++i) {
        line[i] = std::byte(pairs[i]), line[kHalfLine + i] = std::byte(pairs[i] >> 8);
      }
    }
  }
};

Registered<PackCodes> registered;

}  // namespace
}  // namespace atb
