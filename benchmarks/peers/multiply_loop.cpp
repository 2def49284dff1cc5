// A loop that does nothing but multiply and add, in registers. benchmarks/latent_attention.py times it.

#include <cstdint>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vector = float __attribute__((vector_size(4 * kLanes)));
constexpr int kChains = 14;  // enough to hide an instruction's latency, and few enough for 16 registers

// Through these, the compiler can neither know the factor nor drop the sums.
volatile float factor = 0.5f;
thread_local volatile float result;

void run_chains(int64_t steps) {
  const Vector x = Vector{} + factor;
  Vector sums[kChains];
  for (Vector& sum : sums) sum = Vector{} + factor;
  for (; steps > 0; --steps) {
#pragma GCC unroll kChains
    for (Vector& sum : sums) sum = sum * x + x;
  }
  Vector total{};
  for (const Vector& sum : sums) total += sum;
  for (int lane = 0; lane < kLanes; ++lane) result = total[lane];
}

}  // namespace

// Gives the number of fp32 operations.
extern "C" int64_t multiply_add(int64_t steps, int threads) {
#pragma omp parallel num_threads(threads)
  run_chains(steps);
  return 2 * kLanes * kChains * steps * threads;
}
