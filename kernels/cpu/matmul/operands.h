// The two sides of a matrix product, as they lie in memory. tiling/formats.py describes the layouts.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>

#include "tiling/Format.h"
#include "tiling/Multiplier.h"
#include "tiling/spec.h"

namespace atb {

constexpr int64_t step_of(Format format) { return kFormatSteps[int64_t(format)]; }
constexpr int64_t step_bytes_of(Format format) { return kFormatStepBytes[int64_t(format)]; }
constexpr int64_t span_of(Format format) { return kFormatSpans[int64_t(format)]; }

static_assert(std::ranges::all_of(kFormatSteps, std::has_single_bit<uint64_t>));
constexpr int64_t steps_in(Format format, int64_t depth) {
  return (depth + step_of(format) - 1) >> std::countr_zero(uint64_t(step_of(format)));
}

constexpr int64_t panel_bytes_of(Format format, int64_t depth) {
  return kFormatHeaderBytes[int64_t(format)] + steps_in(format, depth) * step_bytes_of(format);
}

// What comes before the steps of a BFLOAT12 panel.
struct alignas(64) PanelHeader {
  int64_t escapes;  // bytes from this header to the panel's first escape
  int32_t escape_count;
  int32_t gap;       // steps before the first that escapes
  uint8_t exponent;  // the lowest of its eight, without the last bit
};
static_assert(sizeof(PanelHeader) == kPanelHeaderBytes);

// The rest of the high bytes, for a step with a value outside its panel's exponents.
struct Escape {
  int32_t gap;  // steps from this one to the next that escapes
  std::byte nibbles[4 * kPanel];
};
static_assert(sizeof(Escape) == kEscapeBytes);

// kPanel columns of the right-hand matrix, from some step of the reduction on.
struct Panel {
  const std::byte* data = nullptr;
  Format format = Format::NONE;
  int64_t step_bytes = step_bytes_of(format);
  const std::byte* next_escaped = nullptr;  // a step, which `escape` completes
  const Escape* escape = nullptr;
  int64_t exponent = 0;           // a byte would leave padding, for which GCC keeps some tiles in memory
  const float* scales = nullptr;  // of codes: a line for each span, and `to_offsets` further on, unless 0, its offsets
  int64_t to_offsets = 0;
  const void* table = nullptr;

  // Number `index` of a packed weight.
  static Panel packed(const std::byte* weight, Format format, int64_t depth, int64_t index) {
    const int64_t head = kFormatHeaderBytes[int64_t(format)];
    const std::byte* const start = weight + index * panel_bytes_of(format, depth);
    Panel panel{start + head, format};
    if (head) {
      const auto& header = *reinterpret_cast<const PanelHeader*>(start);
      panel.next_escaped = panel.data + header.gap * panel.step_bytes;
      panel.escape = reinterpret_cast<const Escape*>(start + header.escapes);
      panel.exponent = header.exponent;
    }
    return panel;
  }

  void pass_escape() { next_escaped += escape++->gap * step_bytes; }

  Panel from(int64_t k) const {
    Panel rest = *this;
    rest.data += steps_in(format, k) * step_bytes;
    if (scales) rest.scales += steps_in(format, k) * (span_of(format) < kGroup ? 2 * kPanel : kPanel);
    while (rest.escape && rest.next_escaped < rest.data) rest.pass_escape();
    return rest;
  }
};

// kGroup activations as integers. Their sums are exact, and are scaled once for the group.
template <class T>
struct Group {
  alignas(8) float scale;
  T values alignas(8)[kGroup];
};

template <>
struct Group<int8_t> {
  float scale;
  // Minus the sums of all the values and of each half, which undo an offset on the weights.
  int32_t deficits[3];
  float float_deficits[3];
  alignas(32) int8_t values[kGroup];
};

// Which of those serves span `index` of a group.
template <int kSpan>
constexpr int64_t part_of(int64_t index) {
  return kSpan == kGroup ? 0 : 1 + index;
}

// The left-hand matrix, in the form that its dot product reads. Zeros follow a row, up to a whole step of the panel.
struct Operand {
  Multiplier multiplier;
  const void* data;
  int64_t row_bytes, rows, depth;

  int64_t bytes(int64_t n) const { return (n + kGroup - 1) / kGroup * kDotGroupBytes[int64_t(multiplier.dot)]; }

  // At most n values of each row, from the start of a group.
  Operand part(int64_t k, int64_t n) const {
    return {multiplier, static_cast<const std::byte*>(data) + bytes(k), row_bytes, rows, std::min(n, depth - k)};
  }
};

// What is to come from memory meanwhile.
struct Fetch {
  const std::byte* start;
  int64_t bytes;
};

struct Sums {
  float* data;  // kPanel for each row
  int64_t stride;
  bool resume = false;    // carry on from the values there
  bool integers = false;  // they are int32, and the scales of the operand's groups are not read
};

}  // namespace atb
