// `quantize KIND IN.gguf OUT.gguf` is llama-quantize with its defaults. That program needs much more of llama.cpp
// built.
#include <map>
#include <string>

#include "llama.h"

int main(int count, char** arguments) {
  if (count != 4) return 2;
  const std::map<std::string, llama_ftype> kinds = {{"q4_0", LLAMA_FTYPE_MOSTLY_Q4_0},
                                                    {"q4_k_m", LLAMA_FTYPE_MOSTLY_Q4_K_M}};
  llama_backend_init();
  llama_model_quantize_params params = llama_model_quantize_default_params();
  params.ftype = kinds.at(arguments[1]);
  return llama_model_quantize(arguments[2], arguments[3], &params);
}
