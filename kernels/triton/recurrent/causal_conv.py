"""out[t] = silu(bias + sum over j of weight[j] * x[t - (taps - 1) + j]). The state holds the earlier x."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.functions import sigmoid
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.tiles import at, blocks, clamp, column_span, read, row_span, size, stride, write
from atb_py.kernels.triton.recurrent.sequences import find_sequence
from atb_py.tiling.recurrent.causal_conv import TILE_ROWS, CausalConvTiling

T = offsets(CausalConvTiling, "x weight bias state query_start_loc seq_lens state_ids out silu")


@triton.jit
def _inputs(x, state, t, place, count, kept, in_columns, ROWS: tl.constexpr, TAPS: tl.constexpr, ALIGN: tl.constexpr):
    """ROWS inputs from `place` on, among the `kept` of the state and the `count` of x that follow TAPS - 1 places."""
    places, in_state = row_span(place, kept, ROWS)
    earlier = read(state + places * stride(t, T.state, 1, ALIGN), in_state & in_columns)
    tokens, before_end = row_span(place - (TAPS - 1), count, ROWS)
    from_first = (tl.arange(0, ROWS) >= clamp(TAPS - 1 - place, 0, ROWS).to(tl.int32))[:, None]
    return earlier + read(at(x, t, T.x, ALIGN, tokens), from_first & before_end & in_columns)


@triton.jit
def causal_conv(
    x, weight, bias, state, query_start_loc, seq_lens, state_ids, out, t,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    channels = size(t, T.x, 1, ALIGN)
    strips = tl.cdiv(channels, COLUMNS)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        first, end, row, continues = find_sequence(
            query_start_loc, seq_lens, state_ids, t, block // strips, size(t, T.x, 0), size(t, T.state, 0),
            T.query_start_loc, T.seq_lens, T.state_ids,
        )  # fmt: skip
        columns, in_columns = column_span(block % strips * COLUMNS, channels, COLUMNS)
        new, old = at(x, t, T.x, ALIGN, first) + columns, at(state, t, T.state, ALIGN, row) + columns
        count, kept = end - first, continues * (TAPS - 1)
        for token in range(0, count, ROWS):
            total = tl.zeros((ROWS, COLUMNS), tl.float32)
            if row >= 0:
                if bias is not None:
                    total += read(bias + columns, in_columns)
                for tap in range(TAPS):
                    factors = read(at(weight, t, T.weight, ALIGN, tap) + columns, in_columns)
                    total += factors * _inputs(new, old, t, token + tap, count, kept, in_columns, ROWS, TAPS, ALIGN)
                if SILU:
                    total *= sigmoid(total)
            tokens, in_tokens = row_span(first + token, end, ROWS)
            write(at(out, t, T.out, ALIGN, tokens) + columns, total, in_tokens & in_columns)
        if row >= 0:
            last = _inputs(new, old, t, count, count, kept, in_columns, ROWS, TAPS, ALIGN)
            tl.debug_barrier()  # a thread writes rows that others have read
            places, in_state = row_span(0, TAPS - 1, ROWS)
            write(old + places * stride(t, T.state, 1, ALIGN), last, in_state & in_columns)


KERNEL = Kernel(T, causal_conv, lambda t: t.weight.shape[0] <= TILE_ROWS)  # the state is one tile
