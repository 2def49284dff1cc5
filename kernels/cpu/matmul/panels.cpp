// Panels made of plain rows, and rows read back out of panels.
#include "matmul/matmul.h"
#include "matmul/microkernel.h"

namespace atb {
namespace {

// Transposes squares of 32-bit lanes. read(row, at) gives a vector of a row's lanes.
template <class Read>
ATB_INLINE void transpose_lanes(const std::byte* const* rows, int64_t lanes, float* out, Read read) {
  for (int64_t column = 0; column < kPanel; column += kLanes) {
    for_lanes(lanes, [=](auto at) ATB_FORMULA {
      Vec square[kLanes];
      ATB_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = rows[column + i] ? read(rows[column + i], at) : Vec(0.f);
      }
      transpose(square);
      ATB_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (std::is_same_v<decltype(at), Whole> || at.index + i < lanes) {
          store(out + (at.index + i) * kPanel + column, square[i]);
        }
      }
    });
  }
}

// Values move four bytes at a time, whatever their type. The few that are left over go one by one.
void transpose_bytes(const std::byte* const* rows, int64_t bytes, int64_t padded, float* out) {
  transpose_lanes(rows, bytes / 4, out,
                  [](const std::byte* row, auto at) ATB_FORMULA { return at(reinterpret_cast<const float*>(row)); });
  float* const rest = out + bytes / 4 * kPanel;
  std::fill(rest, out + padded / 4 * kPanel, 0.f);
  for (int64_t j = 0; bytes % 4 && j < kPanel; ++j) {
    if (rows[j]) std::memcpy(rest + j, rows[j] + bytes / 4 * 4, bytes % 4);
  }
}

}  // namespace

Panel transpose_into_panel(const std::byte* const* rows, DType dtype, int64_t depth, float* buffer) {
  const Format format = dtype == DType::BFLOAT16 ? Format::BFLOAT16
                        : dtype == DType::INT8   ? Format::INT8
                                                 : Format::FLOAT32;
  if (dtype == DType::FLOAT16) {
    transpose_lanes(rows, depth, buffer,
                    [](const std::byte* row, auto at) ATB_FORMULA { return at(reinterpret_cast<const f16*>(row)); });
  } else {
    transpose_bytes(rows, depth * itemsize(dtype), steps_in(format, depth) * step_bytes_of(format) / kPanel, buffer);
  }
  return {as_row(buffer).data, format};
}

void write_line(float* line, Row first, Row second, int64_t width) {
  static constexpr bf16 kZeros[kPanel] = {};
  if (first.dtype == DType::BFLOAT16 || second.dtype == DType::BFLOAT16) {
    const bf16 *const low = first ? first.as<bf16>() : kZeros, *const high = second ? second.as<bf16>() : kZeros;
    write(line, width, [=](auto at) ATB_FORMULA { return as_pairs(at(low), at(high)); });
  } else {
    widen_into(line, first, width = first ? width : 0);
  }
  std::fill(line + width, line + kPanel, 0.f);
}

void read_column(const Multiplier& multiplier, Panel panel, int64_t column, int64_t depth, float* out) {
  constexpr int64_t kPiece = 64;
  const Microkernel& kernel = microkernel(multiplier, panel.format);
  alignas(64) std::byte buffer[kPiece * kPanel * sizeof(float)];
  for (int64_t first = 0; first < depth; first += kPiece, panel = panel.from(first < depth ? kPiece : 0)) {
    const int64_t count = std::min(kPiece, depth - first);
    Panel plain = panel;
    if (panel.escape || panel.scales) {
      kernel.unpack(panel, steps_in(panel.format, count), buffer);
      plain = {buffer, kernel.unpacked};
    }
    const int64_t size = kFormatBits[int64_t(plain.format)] / 8, step = step_of(plain.format);
    const bool whole_word = step * size == 4;  // a length that is a constant spares each copy a call
    std::byte gathered[kPiece * sizeof(float)];
    for (int64_t k = 0; k < count; k += step) {
      const std::byte* const lane = plain.data + (k * kPanel + column * step) * size;
      whole_word ? std::memcpy(gathered + k * size, lane, 4) : std::memcpy(gathered + k * size, lane, 2);
    }
    const DType narrow = plain.format == Format::FLOAT16 ? DType::FLOAT16 : DType::BFLOAT16;
    widen_into(out + first, {gathered, size == 4 ? DType::FLOAT32 : narrow}, count);
  }
}

}  // namespace atb
