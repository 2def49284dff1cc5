// A loop that does nothing but read memory. atb_py/bench/bandwidth.py times it.

#include <cstdint>

namespace {

// Reads equal parts side by side, as some cores keep more misses in flight over several streams than over one.
uint64_t sum_words(const uint64_t* words, int64_t count, int streams) {
  constexpr int kLine = 8;  // words in a cache line
  // An odd number of lines to a part, or the streams would compete for the same sets of each cache.
  const int64_t part = ((count / kLine / streams - 1) | 1) * kLine;
  const int64_t streamed = part > 0 ? streams * part : 0;
  uint64_t sums[kLine] = {}, sum = 0;
  for (int64_t i = 0; i < part; i += kLine) {
    for (const uint64_t* line = words + i; line < words + streamed; line += part) {
#pragma GCC unroll kLine
      for (int word = 0; word < kLine; ++word) sums[word] += line[word];
    }
  }
  for (int64_t i = streamed; i < count; ++i) sum += words[i];
  for (uint64_t lane : sums) sum += lane;
  return sum;
}

}  // namespace

// Gives the sum, so that no read can be left out.
extern "C" uint64_t read_words(const uint64_t* words, int64_t count, int threads, int streams) {
  uint64_t sum = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : sum)
  for (int thread = 0; thread < threads; ++thread) {
    const int64_t begin = count * thread / threads, end = count * (thread + 1) / threads;
    sum += sum_words(words + begin, end - begin, streams);
  }
  return sum;
}
