// The table of microkernels for the formats that hold values, by format and dot product.
#include "matmul/matrix_tile.h"
#include "matmul/table.h"

namespace atb {
namespace {

template <class M, class L, Format kFormat>
constexpr void add_matrix_row(Microkernels& table) {
  Microkernel& kernel = table[int(kFormat)][int(Dot::BFLOAT16_MATRIX)];
  kernel.whole = MatrixTile<M, L, kFormat>::run, kernel.streams = 1;
}

template <class L, class M, bool kBf16, bool kDots>
constexpr Microkernels make_table() {
  using enum Format;
  // With 16 registers, only a small tile has room to unpack in them.
  constexpr int kFew = std::min(L::kRegisters > 16 && L::kLanes > 4 ? 8 : 2, tile_rows<L>(Dot::FLOAT32));
  // Widening bf16 in the tile takes turns from AVX-512's two multipliers. Narrower vectors have a port to spare.
  constexpr bool kWidenOnce = L::kLanes == 16;

  Microkernels table{};
  add_row<L, FLOAT32, Dot::FLOAT32>(table);
  add_row<L, FLOAT16, Dot::FLOAT32, kWidenOnce ? 24 : kAnyRows>(table);
  add_row<L, BFLOAT16, Dot::FLOAT32, kWidenOnce ? 24 : kAnyRows>(table);
  add_row<L, BFLOAT16_ROWS, Dot::FLOAT32, 6>(table);
  add_row<L, INT16, Dot::INT16>(table);
  add_row<L, INT8, Dot::INT16, kFew>(table);
  if constexpr (kBf16) add_row<L, BFLOAT16, Dot::BFLOAT16>(table);
  if constexpr (L::kLanes >= kMinBfloat12Lanes) {
    add_row<L, BFLOAT12, Dot::FLOAT32, kFew>(table);
    add_row<L, BFLOAT12, Dot::BFLOAT16, kFew>(table);
  }
  if constexpr (kDots) add_row<L, INT8, Dot::INT8>(table);
  if constexpr (kDots && L::kLanes > 4) {
    add_row<L, INT16, Dot::INT16_FUSED>(table);
    add_row<L, INT8, Dot::INT16_FUSED, kFew>(table);
  }
  if constexpr (requires { L::add_matrices; }) add_row<L, INT8, Dot::INT8_MATRIX>(table);
  if constexpr (!std::is_void_v<M>) {
    add_matrix_row<M, L, BFLOAT16>(table), add_matrix_row<M, L, BFLOAT12>(table), add_matrix_row<M, L, INT8>(table);
  }
  return table;
}

constexpr Microkernels kNativeValues = make_table<Native, NativeMatrices, Native::kHasBf16, Native::kHasDots>();
constexpr Microkernels kPlainValues = make_table<Twins, PlainMatrices, true, true>();

}  // namespace

const Microkernels& microkernels_of_values(bool plain) { return plain ? kPlainValues : kNativeValues; }

}  // namespace atb
