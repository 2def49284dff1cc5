// Runs a chain's program on one tile at a time, so that only its inputs and its result touch memory.
#include "tiling/elementwise.h"

#include "elementwise/instructions.h"

namespace atb {
namespace {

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
        const bool is_result = in_place && i + 1 == program.size;
        T* const place = is_result ? result.as<T>() : storage + target * tile_size;
        registers[target] = place;
        if (instruction.opcode == Opcode::CONSTANT && n <= constants_filled && !is_result) continue;
        execute(instruction, place, registers, n);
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
