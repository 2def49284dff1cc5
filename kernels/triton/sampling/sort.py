"""The few largest values of each short row, in descending order. Each pass over the tile takes out the next."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.ranking import OUT, best_in_rows, keys_of
from atb_py.kernels.triton.common.tiles import at, blocks, column_span, read, row_span, size, write
from atb_py.tiling.sampling.sort import SortTiling

T = offsets(SortTiling, "x values indices")
_WIDEST, _MOST = 1024, 64  # beyond these, torch's sort is the better way


@triton.jit
def sort(x, values, indices, t, ROWS: tl.constexpr, COLUMNS: tl.constexpr, COUNT: tl.constexpr, ALIGN: tl.constexpr):
    count = size(t, T.values, 1)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        rows, in_rows = row_span(block * ROWS, size(t, T.x, 0), ROWS)
        columns, in_columns = column_span(0, size(t, T.x, 1, ALIGN), COLUMNS)
        given = read(at(x, t, T.x, ALIGN, rows) + columns, in_rows & in_columns)
        keys, places = tl.where(in_columns, keys_of(given), OUT), tl.arange(0, COLUMNS)[None, :]

        chosen, bits = tl.zeros((ROWS, COUNT), tl.int32), tl.zeros((ROWS, COUNT), tl.int32)
        for i in range(count.to(tl.int32)):
            _, place = best_in_rows(keys, places)
            best = tl.max(tl.where(places == place, given.to(tl.int32, bitcast=True), OUT), 1)[:, None]
            here = tl.arange(0, COUNT)[None, :] == i
            chosen, bits = tl.where(here, place, chosen), tl.where(here, best, bits)
            keys = tl.where(places == place, OUT, keys)

        slots, in_slots = column_span(0, count, COUNT)
        write(at(values, t, T.values, 1, rows) + slots, bits.to(tl.float32, bitcast=True), in_rows & in_slots)
        write(at(indices, t, T.indices, 1, rows) + slots, chosen, in_rows & in_slots)


KERNEL = Kernel(T, sort, lambda t: t.x.shape[1] <= _WIDEST and t.values.shape[1] <= _MOST)
