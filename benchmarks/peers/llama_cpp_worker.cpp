// llama.cpp behind the protocol of atb_py/bench/workers/protocol.py: worker THREADS MODEL.gguf on|off
// The last argument is for flash attention. All else is as llama-bench has it.

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "ggml-cpu.h"
#include "llama.h"

namespace {

using Tokens = std::vector<llama_token>;

void expect(bool holds, const char* failure) {
  if (holds) return;
  std::cerr << failure << '\n';
  std::exit(1);
}

// Two passes, as std::max_element is not vectorized and would be charged to llama.cpp.
llama_token argmax(const float* logits, int count) {
  float top = logits[0];
#pragma omp simd reduction(max : top)
  for (int i = 0; i < count; ++i) top = top > logits[i] ? top : logits[i];
  return std::find(logits, logits + count, top) - logits;
}

class Engine {
 public:
  Engine(int threads, const char* file, bool flash) {
    model_ = llama_model_load_from_file(file, llama_model_default_params());
    expect(model_, "the model did not load");
    params_.n_threads = params_.n_threads_batch = threads;
    params_.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    auto pool_params = ggml_threadpool_params_default(threads);
    pool_ = ggml_threadpool_new(&pool_params);
  }

  // Forgets the old sequences. A context that already has the size is kept, with its buffers.
  void reset(unsigned sequences, unsigned prompt, unsigned room) {
    const unsigned cells = sequences * GGML_PAD(prompt + room, 256), inputs = sequences * prompt;
    if (!context_ || params_.n_seq_max != sequences || params_.n_ctx != cells || params_.n_batch != inputs) {
      llama_free(context_);
      llama_batch_free(batch_);
      params_.n_seq_max = sequences, params_.n_ctx = cells, params_.n_batch = inputs;
      context_ = llama_init_from_model(model_, params_);
      expect(context_, "no context could be made");
      llama_attach_threadpool(context_, pool_, nullptr);
      batch_ = llama_batch_init(inputs, 0, 1);
    }
    llama_memory_clear(llama_get_memory(context_), false);
    cached_ = 0;
  }

  // Takes as many tokens for each sequence, one sequence after another, and gives the next token of each.
  const Tokens& advance(const Tokens& tokens) {
    const int length = tokens.size() / params_.n_seq_max;
    batch_.n_tokens = tokens.size();
    for (int i = 0; i < batch_.n_tokens; ++i) {
      batch_.token[i] = tokens[i];
      batch_.pos[i] = cached_ + i % length;
      batch_.n_seq_id[i] = 1;
      batch_.seq_id[i][0] = i / length;
      batch_.logits[i] = i % length == length - 1;
    }
    expect(llama_decode(context_, batch_) == 0, "llama_decode failed");
    cached_ += length;
    chosen_.clear();
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model_));
    for (int last = length - 1; last < batch_.n_tokens; last += length) {
      chosen_.push_back(argmax(llama_get_logits_ith(context_, last), vocabulary));
    }
    return chosen_;
  }

  Tokens decode(int steps) {
    Tokens all;
    while (steps--) std::ranges::copy(advance(Tokens(chosen_)), std::back_inserter(all));
    return all;
  }

 private:
  llama_context_params params_ = llama_context_default_params();
  llama_model* model_;
  ggml_threadpool* pool_;
  llama_context* context_ = nullptr;
  llama_batch batch_ = {};
  int cached_ = 0;
  Tokens chosen_;
};

void answer(auto work) {
  const auto start = std::chrono::steady_clock::now();
  const Tokens tokens = work();
  std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  for (llama_token token : tokens) std::cout << ' ' << token;
  std::cout << std::endl;
}

void serve(Engine& engine, std::istringstream request) {
  std::string verb;
  int steps, sequences;
  request >> verb >> steps;
  if (verb == "decode") return answer([&] { return engine.decode(steps); });
  request >> sequences;
  const Tokens prompts(std::istream_iterator<llama_token>(request), {});
  engine.reset(sequences, prompts.size() / sequences, steps);
  answer([&] { return engine.advance(prompts); });
}

}  // namespace

int main(int count, char** arguments) {
  expect(count == 4, "usage: worker THREADS MODEL.gguf on|off");
  llama_backend_init();
  Engine engine(std::stoi(arguments[1]), arguments[2], std::string(arguments[3]) == "on");
  for (std::string line; std::getline(std::cin, line);) serve(engine, std::istringstream(line));
}
