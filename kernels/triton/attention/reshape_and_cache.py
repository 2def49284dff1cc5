"""cache[slot / block size, slot % block size] = the token's heads."""

import triton
import triton.language as tl
from atb_py.kernels.triton.attention.cache import store_token
from atb_py.kernels.triton.common.kernel import Kernel, offsets, whole_heads
from atb_py.kernels.triton.common.tiles import blocks
from atb_py.tiling.attention.reshape_and_cache import ReshapeAndCacheTiling

T = offsets(ReshapeAndCacheTiling, "key value key_cache value_cache slots")


@triton.jit
def reshape_and_cache(
    key, value, key_cache, value_cache, slots, t, HEADS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr
):
    for token in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        store_token(key, key_cache, slots, t, token, T.key, T.key_cache, T.slots, HEADS, COLUMNS, ALIGN)
        if value is not None:
            store_token(value, value_cache, slots, t, token, T.value, T.value_cache, T.slots, HEADS, COLUMNS, ALIGN)


KERNEL = Kernel(T, reshape_and_cache, lambda t: whole_heads(t.key, t.value, t.key_cache, t.value_cache))
