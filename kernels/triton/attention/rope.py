"""Rotates the heads of q and k. Fused, it norms them first and stores k and v in the cache."""

import triton
import triton.language as tl
from atb_py.kernels.triton.attention.cache import cache_line, store_token
from atb_py.kernels.triton.common.functions import rotate
from atb_py.kernels.triton.common.kernel import Kernel, offsets, whole_heads
from atb_py.kernels.triton.common.tiles import at, blocks, column_span, read, real, row_span, size, stride, write
from atb_py.tiling.attention.rope import RopeTiling

T = offsets(RopeTiling, "q k cos sin q_out k_out q_gamma k_gamma v key_cache value_cache slots rotary_chunk eps")


@triton.jit
def _rotate_heads(
    x, gamma, cosines, sines, out, out_stride, count, t, token,
    X: tl.constexpr, HEADS: tl.constexpr, ALIGN: tl.constexpr, CHUNK: tl.constexpr, GATHER: tl.constexpr,
):  # fmt: skip
    width = size(t, X, 2, ALIGN)
    columns, in_columns = column_span(0, width, cosines.shape[1])
    for first in range(0, count, HEADS):
        heads, in_heads = row_span(first, count, HEADS)
        values = read(at(x, t, X, ALIGN, token, heads) + columns, in_heads & in_columns)
        if gamma is not None:
            scale = tl.rsqrt(tl.sum(values * values, 1)[:, None] / width.to(tl.float32) + real(t, T.eps))
            values = values * scale * read(gamma + columns, in_columns)
        values = rotate(values, cosines, sines, size(t, T.cos, 1), CHUNK, GATHER)
        write(out + heads * out_stride + columns, values, in_heads & in_columns)


@triton.jit
def rope(
    q, k, cos, sin, q_out, k_out, q_gamma, k_gamma, v, key_cache, value_cache, slots, t,
    HEADS: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr, CHUNK: tl.constexpr, GATHER: tl.constexpr,
):  # fmt: skip
    for token in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        columns, rotated = column_span(0, size(t, T.cos, 1, ALIGN), COLUMNS)
        position = token % size(t, T.cos, 0)
        cosines = read(at(cos, t, T.cos, ALIGN, position) + columns, rotated)
        sines = read(at(sin, t, T.sin, ALIGN, position) + columns, rotated)

        out, step = at(q_out, t, T.q_out, ALIGN, token), stride(t, T.q_out, 1, ALIGN)
        _rotate_heads(
            q, q_gamma, cosines, sines, out, step, size(t, T.q, 1), t, token, T.q, HEADS, ALIGN, CHUNK, GATHER
        )
        if k_out is not None:
            out, step = at(k_out, t, T.k_out, ALIGN, token), stride(t, T.k_out, 1, ALIGN)
            _rotate_heads(
                k, k_gamma, cosines, sines, out, step, size(t, T.k, 1), t, token, T.k, HEADS, ALIGN, CHUNK, GATHER
            )
        if key_cache is not None:
            line, count = cache_line(key_cache, slots, t, token, T.key_cache, T.slots, ALIGN)
            step = stride(t, T.key_cache, 2, ALIGN)
            _rotate_heads(k, k_gamma, cosines, sines, line, step, count, t, token, T.k, HEADS, ALIGN, CHUNK, GATHER)
        if v is not None:
            store_token(v, value_cache, slots, t, token, T.v, T.value_cache, T.slots, HEADS, COLUMNS, ALIGN)


KERNEL = Kernel(T, rope, lambda t: whole_heads(t.q, t.k, t.v, t.q_out, t.key_cache, t.value_cache))
