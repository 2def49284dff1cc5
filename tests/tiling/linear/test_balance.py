"""By its tilings, a decode step of Llama 3.1 8B keeps many cores evenly busy."""

from itertools import pairwise

import pytest

from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.formats import Format
from atb_py.tiling.linear.linear import LinearTiling
from atb_py.tiling.processors import PROCESSORS

LAYERS = 32
# The columns, the depth, whether it is gated, and how often a step runs it.
PROJECTIONS = [
    (6144, 4096, False, LAYERS),
    (4096, 4096, False, LAYERS),
    (14336, 4096, True, LAYERS),
    (4096, 14336, False, LAYERS),
    (128256, 4096, False, 1),
]


def tiled(platform, rows, columns, depth, swiglu):
    x, out = (TensorSpec((1, rows, n), DType.FLOAT32) for n in (depth, columns))
    weight = TensorSpec((1,), DType.UINT8)
    return LinearTiling(x=x, weight=weight, out=out, depth=depth, format=Format.BFLOAT12, gated=swiglu).tile(platform)


def busiest_core(tiling, cores):
    """The weights that it reads, with no help from others."""
    if tiling.finish_blocks:
        pieces = tiling.groups * ceil_div(tiling.depth, tiling.slab)
        return ceil_div(pieces, tiling.blocks) * tiling.slab * tiling.group_width
    units, shares = ceil_div(tiling.groups, tiling.grain), min(cores, tiling.blocks)
    starts = [units * (tiling.blocks * share // shares) // tiling.blocks for share in range(shares + 1)]
    return max(end - start for start, end in pairwise(starts)) * tiling.grain * tiling.depth * tiling.group_width


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("cores", [32, 96, 192])
def test_within_15_percent_of_balance(cores, rows):
    platform = Platform("cpu", cores, 1 << 20, processor=next(p for p in PROCESSORS if p.name == "avx512-bf16"))
    tilings = [(tiled(platform, rows, *shape), count) for *shape, count in PROJECTIONS]
    taken = sum(count * busiest_core(tiling, cores) for tiling, count in tilings)
    even = sum(count * tiling.groups * tiling.group_width * tiling.depth for tiling, count in tilings) / cores
    assert 1 <= taken / even < 1.15
