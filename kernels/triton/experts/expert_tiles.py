"""Sorts the choices by expert, and lists the tiles of rows of the grouped product. No block waits for another."""

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.tiles import at, blocks, size, span
from atb_py.tiling.experts.expert_tiles import ExpertTilesTiling

T = offsets(ExpertTilesTiling, "experts order tiles matrices rows")


@triton.jit
def _ids(experts, t, first, COLUMNS: tl.constexpr):
    """Some choices, and their experts. A bad id counts as one past the last, and no choice as two."""
    width, matrices = size(t, T.experts, 1).to(tl.int32), tl.load(t + T.matrices).to(tl.int32)
    choices, inside = span(first, size(t, T.experts, 0) * width, COLUMNS)
    choices = choices.to(tl.int32)
    ids = tl.load(at(experts, t, T.experts, 1, choices // width, choices % width), inside)
    ids = tl.where((ids >= 0) & (ids < matrices), ids, matrices).to(tl.int32)
    return choices, tl.where(inside, ids, matrices + 1)


@triton.jit
def _first_tile(expert, start, rows):
    """Either bound leaves room for the tiles of all earlier experts, without knowing how many each has."""
    return tl.minimum(start, start // rows + expert)


@triton.jit
def expert_tiles(experts, order, tiles, t, COLUMNS: tl.constexpr):
    count, rows = size(t, T.order, 0), tl.load(t + T.rows).to(tl.int32)
    for expert in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        start = tl.zeros((), tl.int32)
        for first in range(0, count, COLUMNS):
            _, ids = _ids(experts, t, first, COLUMNS)
            start += tl.sum((ids < expert).to(tl.int32), 0)

        end = start
        for first in range(0, count, COLUMNS):
            choices, ids = _ids(experts, t, first, COLUMNS)
            mine = (ids == expert).to(tl.int32)
            tl.store(order + end + tl.cumsum(mine, 0) - 1, choices, ids == expert)
            end += tl.sum(mine, 0)

        first_tile = _first_tile(expert, start, rows)
        for tile in range(first_tile, _first_tile(expert + 1, end, rows)):
            begin, fields = start + (tile - first_tile) * rows, at(tiles, t, T.tiles, 1, tile)
            tl.store(fields, expert)
            tl.store(fields + 1, begin)
            tl.store(fields + 2, tl.minimum(begin + rows, end))


KERNEL = Kernel(T, expert_tiles)
