// Runs a chain's program on one tile at a time, so that only its inputs and its result touch memory.
#include "tiling/elementwise.h"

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

void execute(const Instruction& instruction, float* out, const float* a, const float* b, int64_t n) {
#define ATB_OPCODE(name, formula)                      \
  case Opcode::name:                                   \
    return write(out, n, [=](auto at) ATB_FORMULA {    \
      [[maybe_unused]] const Vec x = at(a), y = at(b); \
      return formula;                                  \
    })
  switch (instruction.opcode) {
    case Opcode::CONSTANT:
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
      ATB_OPCODE(GELU, x * 0.5f * (erf(x * 0.707106781f) + 1.f));
      ATB_OPCODE(GELU_TANH, x * sigmoid(x * polynomial(x * x, 1.59576912f, 0.0713548163f)));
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
  }
#undef ATB_OPCODE
}

void execute(const Instruction& instruction, int64_t* out, const int64_t* a, const int64_t* b, int64_t n) {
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
  }
#undef ATB_OPCODE
}

const int64_t* widen(Row row, int64_t n, int64_t* buffer) {
  visit_integers(row, [&](auto* in) { std::copy_n(in, n, buffer); });
  return buffer;
}

void narrow(Row out, const int64_t* values, int64_t n) {
  if (out.dtype == DType::BOOL) return void(std::copy_n(values, n, out.as<bool>()));
  visit_integers(out, [&](auto* typed) { std::copy_n(values, n, typed); });
}

struct Elementwise : ElementwiseArguments {
  static constexpr int64_t kMaxRegisters =
      std::extent_v<decltype(tiling.inputs.items)> + std::extent_v<decltype(program.items)>;
  const int64_t last = out.rank() - 1;

  void run(Block block) const { integers ? run_as<int64_t>(block) : run_as<float>(block); }

  template <class T>
  void run_as(Block& block) const {
    T* const storage = reinterpret_cast<T*>(register_buffer);
    const T* registers[kMaxRegisters];
    int64_t constants_filled = 0;
    block.for_pieces(tiling, out.size(last), tile_size, [&](int64_t row, int64_t column, int64_t n) {
      for (int64_t i = 0; i < inputs.size; ++i) {
        registers[i] = read(inputs[i], row, column, n, storage + i * tile_size);
      }
      const Row result = out.flat_row(row) + column;
      const bool in_place = std::is_same_v<T, float> && result.dtype == DType::FLOAT32;
      for (int64_t i = 0, target = inputs.size; i < program.size; ++i, ++target) {
        const Instruction& instruction = program[i];
        T* const place = in_place && i + 1 == program.size ? result.as<T>() : storage + target * tile_size;
        registers[target] = place;
        if (instruction.opcode == Opcode::CONSTANT && n <= constants_filled) continue;
        execute(instruction, place, registers[instruction.a], registers[instruction.b], n);
      }
      constants_filled = std::max(constants_filled, n);
      if (!in_place) narrow(result, registers[inputs.size + program.size - 1], n);
    });
  }

  template <class T>
  const T* read(Tensor input, int64_t row, int64_t column, int64_t n, T* buffer) const {
    const int64_t stride = input.stride(last);
    const Row first = input.flat_row(row) + column * stride;
    if (stride == 1) return widen(first, n, buffer);
    if (stride == 0) {
      std::fill_n(buffer, n, T(*widen(first, 1, buffer)));
      return buffer;
    }
    // Values of the registers' own type need no widening, and so must not stay in the shared `gathered`.
    const Row packed{first.dtype == DType::FLOAT32 ? reinterpret_cast<std::byte*>(buffer) : gathered, first.dtype};
    copy_strided(packed.data, 1, first.data, stride, n, itemsize(first.dtype));
    return widen(packed, n, buffer);
  }
};

Registered<Elementwise> registered;

}  // namespace
}  // namespace atb
