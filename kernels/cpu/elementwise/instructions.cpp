#include "elementwise/instructions.h"

#include "common/functions.h"

namespace atb {
namespace {

template <class T>
ATB_INLINE Vec rounded(Vec v) {
  T narrowed[kLanes];
  store(narrowed, v);
  return load(narrowed);
}

ATB_INLINE Vec flag(Vec::batch_bool_type holds) { return select(holds, Vec(1.f), Vec(0.f)); }

}  // namespace

void execute(const Instruction& instruction, float* out, const float* const* registers, int64_t n) {
  const float *const a = registers[instruction.a], *const b = registers[instruction.b],
                     *const c = registers[instruction.c];
#define ATB_OPCODE(name, formula)                      \
  case Opcode::name:                                   \
    return write(out, n, [=](auto at) ATB_FORMULA {    \
      [[maybe_unused]] const Vec x = at(a), y = at(b); \
      return formula;                                  \
    })
  switch (instruction.opcode) {
    default:  // CONSTANT: the host gives no other opcode to floats
      return void(std::fill_n(out, n, instruction.constant));
      ATB_OPCODE(COPY, x);
      ATB_OPCODE(ROUND_FLOAT16, rounded<f16>(x));
      ATB_OPCODE(ROUND_BFLOAT16, rounded<bf16>(x));
      ATB_OPCODE(NEG, -x);
      ATB_OPCODE(ABS, abs(x));
      ATB_OPCODE(SQRT, sqrt(x));
      ATB_OPCODE(RSQRT, 1.f / sqrt(x));
      ATB_OPCODE(EXP, exp_any(x));
      ATB_OPCODE(LOG, log_any(x));
      ATB_OPCODE(SIN, sin_cos(x).sin);
      ATB_OPCODE(COS, sin_cos(x).cos);
      ATB_OPCODE(TAN, sin_cos(x).tan());
      ATB_OPCODE(TANH, tanh(x));
      ATB_OPCODE(SIGMOID, sigmoid(x));
      ATB_OPCODE(SILU, silu(x));
      ATB_OPCODE(RELU, select(x < 0.f, Vec(0.f), x));
      ATB_OPCODE(GELU, gelu(x));
      ATB_OPCODE(GELU_TANH, x * sigmoid(x * polynomial(x * x, 1.59576912f, 0.0713548163f)));
      ATB_OPCODE(ERF, select(isnan(x), x, erf(x)));
      ATB_OPCODE(LOG1P, log1p_any(x));
      ATB_OPCODE(FLOOR, floor(x));
      ATB_OPCODE(CEIL, ceil(x));
      ATB_OPCODE(NOT, flag(x == 0.f));
      ATB_OPCODE(ADD, x + y);
      ATB_OPCODE(SUB, x - y);
      ATB_OPCODE(MUL, x * y);
      ATB_OPCODE(DIV, x / y);
      ATB_OPCODE(LESS, flag(x < y));
      ATB_OPCODE(GREATER, flag(x > y));
      ATB_OPCODE(EQUAL, flag(x == y));
      ATB_OPCODE(AND, flag((x != 0.f) & (y != 0.f)));
      ATB_OPCODE(OR, flag((x != 0.f) | (y != 0.f)));
      ATB_OPCODE(MAXIMUM, select((x < y) | isnan(y), y, x));
      ATB_OPCODE(MINIMUM, select((x > y) | isnan(y), y, x));
      ATB_OPCODE(SELECT, select(x != 0.f, y, at(c)));
  }
#undef ATB_OPCODE
}

void execute(const Instruction& instruction, int64_t* out, const int64_t* const* registers, int64_t n) {
  const int64_t *const a = registers[instruction.a], *const b = registers[instruction.b],
                       *const c = registers[instruction.c];
  // Arithmetic is unsigned, to wrap as torch's does.
#define ATB_OPCODE(name, formula) \
  case Opcode::name:              \
    return void(                  \
        std::transform(a, a + n, b, out, [](int64_t x, [[maybe_unused]] int64_t y) { return int64_t(formula); }))
  switch (instruction.opcode) {
    default:  // CONSTANT: the host gives no other opcode to integers
      return void(std::fill_n(out, n, instruction.integer));
      ATB_OPCODE(COPY, x);
      ATB_OPCODE(NEG, -uint64_t(x));
      ATB_OPCODE(ABS, x < 0 ? -uint64_t(x) : x);
      ATB_OPCODE(RELU, x < 0 ? 0 : x);
      ATB_OPCODE(NOT, !x);
      ATB_OPCODE(ADD, uint64_t(x) + y);
      ATB_OPCODE(SUB, uint64_t(x) - y);
      ATB_OPCODE(MUL, uint64_t(x) * y);
      ATB_OPCODE(LESS, x < y);
      ATB_OPCODE(GREATER, x > y);
      ATB_OPCODE(EQUAL, x == y);
      ATB_OPCODE(AND, x && y);
      ATB_OPCODE(OR, x || y);
      ATB_OPCODE(MAXIMUM, std::max(x, y));
      ATB_OPCODE(MINIMUM, std::min(x, y));
      ATB_OPCODE(FLOOR_DIVIDE, x / y - (x % y < 0));
      ATB_OPCODE(BITWISE_AND, x & y);
      ATB_OPCODE(BITWISE_OR, x | y);
      ATB_OPCODE(BITWISE_XOR, x ^ y);
    case Opcode::SELECT:
      for (int64_t i = 0; i < n; ++i) out[i] = a[i] ? b[i] : c[i];
  }
#undef ATB_OPCODE
}

}  // namespace atb
