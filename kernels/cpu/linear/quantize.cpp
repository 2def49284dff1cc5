// code = round(value / scale), with one scale for a column or for each group of it. A vector holds a column in each
// lane.
#include "tiling/quantize.h"

#include "linear/panel_rows.h"

namespace atb {
namespace {

// One group of each of a vector's columns.
struct Groups {
  Vec values[kGroup];
  float lowest, highest;  // of the codes

  // The value of the largest magnitude, with its sign. NaN unless all are finite.
  Vec extreme() const {
    Vec found(0.f), poison(0.f);
    for (const Vec value : values) found = select(abs(value) > abs(found), value, found), poison += value * 0.f;
    return found + poison;
  }

  Vec code(int k, Vec inverse) const { return min(max(nearbyint(values[k] * inverse), Vec(lowest)), Vec(highest)); }

  static Vec inverse_of(Vec scale) { return select(abs(scale) > 1e-37f, 1.f / scale, Vec(0.f)); }

  // The extreme gets the lowest code, as in GGUF's Q4_0. Scales that lower the squared error clip large weights, and
  // leave some models worse.
  Vec extreme_scale() const {
    f16 stored[kLanes];
    store(stored, extreme() / lowest);
    return load(stored);
  }

  // Rounded up, a scale clips nothing, even where fp16 has few bits left for it.
  Vec covering_scale() const {
    const Vec exact = abs(extreme()) / highest;
    f16 stored[kLanes];
    store(stored, select(exact == 0.f, exact, fma(exact, Vec(1.f + 0x1p-11f), Vec(0x1p-25f))));
    const Vec above = load(stored);
    store(stored, exact);
    return select(load(stored) == exact, exact, above);
  }
};

struct Quantize : QuantizeArguments {
  const int64_t depth = weight.size(3), steps = steps_in(format, depth), step_bytes = step_bytes_of(format);
  const bool nibbles = format == Format::CODES4;

  void run(Block block) const {
    for (const int64_t p : block.items(tiling)) {
      const std::byte* rows[kPanel];
      find_panel_rows(rows, weight, p, 0);
      span_of(format) ? by_groups(p, rows) : by_columns(p, rows);
    }
  }

  void by_groups(int64_t p, const std::byte* const* rows) const {
    for (int64_t s = p * steps, k = 0; k < depth; ++s, k += kGroup) {
      float* const lines = out.row(s * step_bytes).as<float>();
      f16* const factors = out.row(items * steps * step_bytes).as<f16>() + s * kPanel;
      for (int64_t j = 0; j < kPanel; j += kLanes) {
        const Groups groups = read(rows + j, k);
        const Vec scale = nibbles ? groups.extreme_scale() : groups.covering_scale();
        store(factors + j, scale);
        nibbles ? write_codes<4>(lines + j, groups, scale) : write_codes<8>(lines + j, groups, scale);
      }
    }
  }

  void by_columns(int64_t p, const std::byte* const* rows) const {
    float found[kPanel];
    for (int64_t j = 0; j < kPanel; ++j) found[j] = peak_of(rows[j]) / 127;
    if (scales) {
      const auto [matrix, part, column] = place_of_panel(weight, p);
      std::copy_n(found, std::min(kPanel, weight.size(2) - column), scales.row(matrix, part, column).as<float>());
    }
    for (int64_t s = p * steps, k = 0; k < depth && out; ++s, k += kGroup) {
      for (int64_t j = 0; j < kPanel; j += kLanes) {
        write_codes<8>(out.row(s * step_bytes).as<float>() + j, read(rows + j, k), load(found + j));
      }
    }
  }

  float peak_of(const std::byte* row) const {
    Magnitudes magnitudes;
    visit({const_cast<std::byte*>(row), weight.dtype()}, [&](const auto* values) ATB_FORMULA {
      for_lanes(depth, [&](auto at) ATB_FORMULA {
        at.fetch_ahead(values);
        magnitudes.add(at(values));
      });
    });
    return magnitudes.largest();
  }

  Groups read(const std::byte* const* rows, int64_t first) const {
    Groups groups{{}, nibbles ? -8.f : -127.f, nibbles ? 7.f : 127.f};
    visit(weight.row(), [&]<class T>(T*) ATB_FORMULA {
      for_lanes(std::min(kGroup, depth - first), [&](auto at) ATB_FORMULA {
        Vec square[kLanes];
        ATB_UNROLL for (int i = 0; i < kLanes; ++i) {
          const T* const row = reinterpret_cast<const T*>(rows[i]) + first;
          __builtin_prefetch(row + at.index + 4 * kGroup);
          square[i] = at(row);
        }
        transpose(square);
        std::copy_n(square, kLanes, groups.values + at.index);
      });
    });
    return groups;
  }

  template <int kBits>
  static void write_codes(float* lines, const Groups& groups, Vec scale) {
    constexpr int kQuads = 8 / kBits, kBias = kBits == 8 ? 0 : 1 << (kBits - 1);
    const Vec inverse = Groups::inverse_of(scale);
    for (int line = 0; line < kBits; ++line) {
      Bits word(0);
      ATB_UNROLL for (int i = 0; i < 4 * kQuads; ++i) {
        const Bits code = xsimd::bitwise_cast<uint32_t>(to_int(groups.code(line * 4 * kQuads + i, inverse)));
        word |= ((code + kBias) & ((1 << kBits) - 1)) << (i % 4 * 8 + i / 4 * kBits);
      }
      store(lines + line * kPanel, as_floats(word));
    }
  }
};

Registered<Quantize> registered;

}  // namespace
}  // namespace atb
