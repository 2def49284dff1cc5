// Packs a bf16 weight as BFLOAT12, which tiling/formats.py describes.
#include "tiling/compress.h"

#include "linear/panel_rows.h"
#include "matmul/plain.h"

namespace atb {
namespace {

constexpr int kExponents = 8, kAllExponents = 128;              // without their last bit, which is in the low byte
constexpr int64_t kLine = 4 * kPanel, kPairsBytes = 4 * kLine;  // a step is four lines of BFLOAT16

struct Exponents {
  int least, most;

  static Exponents of(const std::byte* step) {
    const auto* const values = reinterpret_cast<const int16_t*>(step);
    int16_t least = 0x7fff, most = 0;
    for (int i = 0; i < kPairsBytes / 2; ++i) {
      const int16_t magnitude = values[i] & 0x7fff;
      least = std::min(least, magnitude), most = std::max(most, magnitude);
    }
    return {least >> 8, most >> 8};
  }
};

struct Compress : CompressArguments {
  const int64_t depth = weight.size(3), steps = steps_in(Format::BFLOAT12, depth);
  const int64_t panel_bytes = panel_bytes_of(Format::BFLOAT12, depth);

  // Chooses the exponents from which the fewest steps escape.
  void run(Block block) const {
    for (const int64_t p : block.items(tiling)) {
      const std::byte* const values = read(p);
      int32_t held[kAllExponents - kExponents + 1] = {};
      for (int64_t s = 0; s < steps; ++s) {
        const auto [least, most] = Exponents::of(values + s * kPairsBytes);
        const int last = std::min(least, kAllExponents - kExponents);
        for (int lowest = std::max(most - kExponents + 1, 0); lowest <= last; ++lowest) ++held[lowest];
      }
      const int32_t* const best = std::ranges::max_element(held);
      std::memset(&header(p), 0, sizeof(PanelHeader));
      header(p).escape_count = steps - *best, header(p).exponent = best - held;
    }
  }

  void finish(Block block) const {
    auto* escape = out.row(items * panel_bytes).as<Escape>();
    for (int64_t p = 0; p < block.items(tiling).front(); ++p) escape += header(p).escape_count;
    for (const int64_t p : block.items(tiling)) escape = write_panel(header(p), read(p), escape);
  }

  Escape* write_panel(PanelHeader& head, const std::byte* values, Escape* escape) const {
    std::byte* step = reinterpret_cast<std::byte*>(&head + 1);
    head.escapes = reinterpret_cast<std::byte*>(escape) - reinterpret_cast<std::byte*>(&head);
    int32_t* gap = &head.gap;
    int64_t last = 0;
    for (int64_t s = 0; s < steps; ++s, values += kPairsBytes, step += step_bytes_of(Format::BFLOAT12)) {
      const auto [least, most] = Exponents::of(values);
      const bool escapes = least < head.exponent || most >= head.exponent + kExponents;
      write_step(step, values, head.exponent, escapes ? escape->nibbles : nullptr);
      if (escapes) *gap = s - last, last = s, gap = &escape++->gap;
    }
    *gap = steps - last + 1;  // past the end
    return escape;
  }

  // Each 16 bytes of a line hold four columns: first the earlier pairs of all four, and then the later.
  static void write_step(std::byte* step, const std::byte* values, uint8_t lowest, std::byte* escape) {
    using L = Plain<4, 16>;
    for (int64_t at = 0; at < kLine; at += 16) {
      L::Bytes high[2];
      for (int half = 0; half < 2; ++half) {
        const auto early = L::load<L::Bytes>(values + 2 * half * kLine + at);
        const auto late = L::load<L::Bytes>(values + (2 * half + 1) * kLine + at);
        const L::Bytes even{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
        L::store(step + (1 + half) * kLine + at, __builtin_shuffle(early, late, even));
        high[half] = __builtin_shuffle(early, late, even + 1);
        if (!escape) high[half] = (high[half] >> 4 & 8) | ((high[half] & 0x7f) - lowest);
      }
      L::store(step + at, (high[0] & 15) | high[1] << 4);
      if (escape) L::store(escape + at, high[0] >> 4 | (high[1] & 0xf0));
    }
  }

  // A panel as BFLOAT16. Zeros in the columns past the end would make every step escape.
  const std::byte* read(int64_t p) const {
    const std::byte* rows[kPanel];
    find_panel_rows(rows, weight, p, 0);
    std::fill_n(pairs + (steps - 1) * kPairsBytes / 4, kPairsBytes / 4, 0.f);
    return transpose_into_panel(rows, DType::BFLOAT16, depth, pairs).data;
  }

  PanelHeader& header(int64_t p) const { return *out.row(p * panel_bytes).as<PanelHeader>(); }
};

Registered<Compress> registered;

}  // namespace
}  // namespace atb
