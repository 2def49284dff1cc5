// Loops that do nothing but multiply and add, in registers. They give the floor of `atb bench model`'s products.

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512BW__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = uint32_t __attribute__((vector_size(4 * kLanes)));
constexpr int kChains = 12;  // enough to hide an instruction's latency, and few enough for 16 registers

// Through these, the compiler can neither know the factor nor drop the sums.
volatile int factor = 1;
thread_local volatile int64_t result;

// Each sum is also a factor of its next step, so that no product can be hoisted. Gives the number of operations.
template <typename Vector, typename Step>
int64_t run_chains(int64_t steps, int threads, Vector x, int products, Step step) {
#pragma omp parallel num_threads(threads)
  {
    Vector sums[kChains];
    for (Vector& sum : sums) sum = x + decltype(+x[0])(factor);
    for (int64_t i = 0; i < steps; ++i) {
#pragma GCC unroll kChains
      for (Vector& sum : sums) sum = step(sum, x);
    }
    Vector total{};
    for (const Vector& sum : sums) total += sum;
    for (unsigned lane = 0; lane < sizeof total / sizeof total[0]; ++lane) result = total[lane];
  }
  return 2 * products * kChains * steps * threads;
}

// The widest dot product of bytes, with four products to a lane.
#if defined(__AVX512VNNI__)
Ints dot(Ints sum, Ints x) { return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(sum), __m512i(x))); }
#elif defined(__AVX512BW__)
Ints dot(Ints sum, Ints x) {
  return sum + Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(sum), __m512i(x)), __m512i(x)));
}
#elif defined(__AVXVNNI__)
Ints dot(Ints sum, Ints x) { return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(sum), __m256i(x))); }
#elif defined(__AVX2__)
Ints dot(Ints sum, Ints x) {
  return sum + Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(sum), __m256i(x)), __m256i(x)));
}
#endif

}  // namespace

extern "C" int64_t multiply_fp32(int64_t steps, int threads) {
  return run_chains(steps, threads, Floats{} + 0.5f * factor, kLanes, [](Floats sum, Floats x) { return sum * x + x; });
}

#if defined(__AVX2__)
extern "C" int64_t multiply_int8(int64_t steps, int threads) {
  return run_chains(steps, threads, Ints{} + uint32_t(factor), 4 * kLanes,
                    [](Ints sum, Ints x) { return dot(sum, x); });
}
#endif
