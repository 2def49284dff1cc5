// `Native`: the primitives of the instruction set that this library is built for.
#pragma once

#if defined(__aarch64__)
#include "matmul/arm.h"
#else
#include "matmul/x86.h"
#endif
