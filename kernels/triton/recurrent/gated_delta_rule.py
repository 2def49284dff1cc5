"""For each token: S = decay * S + outer(k, beta * (v - decay * k S)); out = q S. A program keeps some columns of S."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.functions import sigmoid, softplus
from atb_py.kernels.triton.common.kernel import Kernel, offsets, whole_heads
from atb_py.kernels.triton.common.tiles import at, blocks, read, real, row_span, size, span, write
from atb_py.kernels.triton.recurrent.sequences import find_sequence
from atb_py.tiling.recurrent.gated_delta_rule import GatedDeltaRuleTiling

T = offsets(
    GatedDeltaRuleTiling, "q k v a b a_log dt_bias state query_start_loc seq_lens state_ids out scale max_beta eps"
)
_MAX_DEPTH = 256


@triton.jit
def _scalar(x, t, TENSOR: tl.constexpr, i, j=None):
    return tl.load(at(x, t, TENSOR, 1, i, j)).to(tl.float32)


@triton.jit
def _unit_column(row, t, DEPTH: tl.constexpr, ALIGN: tl.constexpr):
    places, inside = span(0, size(t, T.k, 2, ALIGN), DEPTH)
    values = read(row + places, inside)
    return (values * tl.rsqrt(tl.sum(values * values) + real(t, T.eps)))[:, None]


@triton.jit
def gated_delta_rule(
    q, k, v, a, b, a_log, dt_bias, state, query_start_loc, seq_lens, state_ids, out, t,
    DEPTH: tl.constexpr, COLUMNS: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    heads, depth, width = size(t, T.v, 1), size(t, T.k, 2), size(t, T.v, 2, ALIGN)
    parts = tl.cdiv(width, COLUMNS)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        first, end, row, continues = find_sequence(
            query_start_loc, seq_lens, state_ids, t, block // parts // heads, size(t, T.v, 0), size(t, T.state, 0),
            T.query_start_loc, T.seq_lens, T.state_ids,
        )  # fmt: skip
        head = block // parts % heads
        key_head = head // (heads // size(t, T.k, 1))
        columns, in_columns = span(block % parts * COLUMNS, width, COLUMNS)
        if row >= 0:
            rows, readable = row_span(0, depth * continues, DEPTH)
            home = at(state, t, T.state, ALIGN, row, head, rows) + columns[None, :]
            s = read(home, readable & in_columns[None, :])
            rate, shift = tl.exp(_scalar(a_log, t, T.a_log, head)), _scalar(dt_bias, t, T.dt_bias, head)
            for token in range(first, end):
                query = _unit_column(at(q, t, T.q, ALIGN, token, key_head), t, DEPTH, ALIGN) * real(t, T.scale)
                key = _unit_column(at(k, t, T.k, ALIGN, token, key_head), t, DEPTH, ALIGN)
                value = read(at(v, t, T.v, ALIGN, token, head) + columns, in_columns)
                beta = real(t, T.max_beta) * sigmoid(_scalar(b, t, T.b, token, head))
                s *= tl.exp(-rate * softplus(_scalar(a, t, T.a, token, head) + shift))
                s += key * (beta * (value - tl.sum(key * s, 0)))[None, :]
                write(at(out, t, T.out, ALIGN, token, head) + columns, tl.sum(query * s, 0), in_columns)
            rows, in_rows = row_span(0, depth, DEPTH)
            write(home, s, in_rows & in_columns[None, :])
        else:
            for token in range(first, end):
                write(at(out, t, T.out, ALIGN, token, head) + columns, tl.zeros((COLUMNS,), tl.float32), in_columns)


KERNEL = Kernel(T, gated_delta_rule, lambda t: whole_heads(t.k, limit=_MAX_DEPTH))
