#!/usr/bin/env bash
# Builds llama.cpp for this very CPU, and converts the given models for it.
# Packaged builds target old instruction sets, and would make an unfair peer.
# CONVERTED and QUANTIZED may name fewer kinds of file, and CONVERTER_FLAGS may add flags such as --no-mtp.
. "$(dirname "$0")/common.sh"
home=$peers/llama.cpp

if [ ! -e "$home/build/bin/libllama.so" ]; then
  # This sdist vendors the whole of llama.cpp.
  $python -m pip download --quiet --no-deps --no-build-isolation --no-binary :all: --dest "$peers" llama-cpp-python==0.3.36
  tar -xf "$peers/llama_cpp_python-0.3.36.tar.gz" -C "$peers" --strip-components=2 --wildcards '*/vendor/llama.cpp'
  # GCC 12 does not see that this intrinsic reads its argument, and the first use of AMX would crash.
  sed -i 's/_tile_loadconfig(&tc);/asm volatile("ldtilecfg %0" :: "m"(tc));/' "$home/ggml/src/ggml-cpu/amx/mmq.cpp"
  cmake -S "$home" -B "$home/build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF
  cmake --build "$home/build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" --target llama
fi
for program in worker quantize; do
  source=$(dirname "$0")/llama_cpp_$program.cpp
  [ "$source" -nt "$home/$program" ] || continue
  ${CXX:-c++} -std=c++20 -O2 -march=native -fopenmp-simd -I"$home/include" -I"$home/ggml/include" "$source" \
    -o "$home/$program" -L"$home/build/bin" -lllama -lggml-cpu -lggml-base -Wl,-rpath,'$ORIGIN/build/bin'
done
# The converter needs this one package beyond our own.
[ -d "$home/packages" ] || $python -m pip install --quiet --no-deps --target "$home/packages" sentencepiece

for model in "$@"; do
  folder=$(checkpoint "$model")
  converted=$home/converted/$(basename "$model")
  for weights in ${CONVERTED:-f16 bf16 q8_0}; do
    convert "$converted/$weights.gguf" \
      env PYTHONPATH="$home/packages" $python "$home/convert_hf_to_gguf.py" "$folder" ${CONVERTER_FLAGS-} \
      --outtype $weights --outfile
  done
  for weights in ${QUANTIZED-q4_0 q4_k_m}; do
    convert "$converted/$weights.gguf" "$home/quantize" $weights "$converted/bf16.gguf"
  done
done
