// The table of microkernels for the formats that hold codes, by format and dot product.
#include "matmul/coded_matrix_tile.h"
#include "matmul/table.h"

namespace atb {
namespace {

// One row is bound by memory, and unpacks in registers. More share a panel of bytes, unless they take the codes faster.
template <class L, Dot kDot>
constexpr void add_integer_rows(Microkernels& table) {
  using enum Format;
  constexpr int kFew = std::is_same_v<L, Twins> ? 0 : 1;
  constexpr bool kPairs = kDot == Dot::INT8_PAIRS && L::kBytePairs;  // unpacked, these would need their signs moved
  add_row<L, CODES2, kDot, kFew>(table);
  add_row<L, CODES3, kDot, kFew>(table);
  add_row<L, CODES4, kDot, kPairs ? kAnyRows : 4 * kFew>(table);
  add_row<L, CODES5, kDot, kPairs ? kAnyRows : kFew>(table);
  add_row<L, CODES6, kDot, kPairs ? kAnyRows : kFew>(table);
  add_row<L, TABLE4, kDot, kFew>(table);
  add_row<L, SMALL_TABLE4, kDot, kPairs ? kAnyRows : kFew>(table);
  add_row<L, CODES8, kDot>(table);
  add_row<L, HALVES8, kDot>(table);
}

template <class L, Format... kFormats>
constexpr void add_float_rows(Microkernels& table) {
  (add_row<L, kFormats, Dot::FLOAT32, 0>(table), ...);
}

template <class L, class M, bool kDots>
constexpr Microkernels make_coded_table() {
  using enum Format;
  Microkernels table{};
  add_float_rows<L, CODES2, CODES3, CODES4, CODES5, CODES6, CODES8, TABLE4, SMALL_TABLE4>(table);
  add_row<L, FLOAT8, Dot::FLOAT32, std::is_same_v<L, Twins> ? 0 : 1>(table);  // no integers can take its place
  if constexpr (kDots) add_integer_rows<L, Dot::INT8>(table);
  if constexpr (requires { L::add_matrices; }) add_integer_rows<L, Dot::INT8_MATRIX>(table);
  if constexpr (std::is_same_v<L, Twins>) {
    for (auto& row : table) row[int(Dot::INT8_PAIRS)] = row[int(Dot::INT8)];
  } else {
    add_integer_rows<L, Dot::INT8_PAIRS>(table);
  }
  if constexpr (!std::is_void_v<M>) {
    for (auto& row : table) row[int(Dot::INT8_TILES)] = row[int(Dot::INT8)];
    table[int(CODES8)][int(Dot::INT8_TILES)].many_rows = multiply_coded_bands<M, L, CODES8>;
    table[int(HALVES8)][int(Dot::INT8_TILES)].many_rows = multiply_coded_bands<M, L, HALVES8>;
  }
  return table;
}

constexpr Microkernels kNativeCodes = make_coded_table<Native, NativeMatrices, Native::kHasDots>();
constexpr Microkernels kPlainCodes = make_coded_table<Twins, PlainMatrices, true>();

}  // namespace

const Microkernels& microkernels_of_codes(bool plain) { return plain ? kPlainCodes : kNativeCodes; }

}  // namespace atb
