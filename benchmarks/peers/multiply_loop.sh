#!/usr/bin/env bash
# Builds the loops that measure the speed of arithmetic, for this very CPU.
. "$(dirname "$0")/common.sh"

${CXX:-c++} -std=c++20 -O3 -ffp-contract=fast -march=native -fopenmp -shared -fPIC "$(dirname "$0")/multiply_loop.cpp" -o "$peers/multiply_loop.so"
