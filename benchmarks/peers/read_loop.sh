#!/usr/bin/env bash
# Builds the loop that measures read bandwidth, for this very CPU.
. "$(dirname "$0")/common.sh"

${CXX:-c++} -std=c++20 -O3 -march=native -fopenmp -shared -fPIC "$(dirname "$0")/read_loop.cpp" -o "$peers/read_loop.so"
