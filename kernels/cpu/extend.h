// All that a kernel outside this library needs, beside the header that is generated from its tiling.
// docs/extending.md lists the names that are public.
#pragma once

#include "common/checks.h"
#include "common/functions.h"
#include "common/kernel.h"
#include "common/norms.h"
#include "common/rotary.h"
#include "matmul/matmul.h"
