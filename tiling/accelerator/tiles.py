"""The sizes of tiles: what the registers of an SM hold well, or what fits the unified buffer of an Ascend core."""

import math
from dataclasses import replace
from functools import singledispatch
from typing import Any, TypeVar

from atb_py.tiling.base.platform import Platform, power_of_two
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Tiling

H100 = Platform("cuda", 132, 227 << 10)
ASCEND_910B = Platform("npu", 40, 192 << 10, cube_cores=20)

_CUDA_TILE = 2048  # values: 16 to each thread of four warps
_CUDA_VECTOR = 8  # 16-bit values in the widest load
_ASCEND_ALIGNMENT = 32  # bytes, of each row in the unified buffer

_T = TypeVar("_T", bound=Tiling)


@singledispatch
def tile(tiling: Tiling, platform: Platform) -> Tiling:
    """What `Tiling.tile` is to the CPU."""
    raise NotImplementedError(tiling.kernel)


def decided(tiling: _T, blocks: int, **variant: Any) -> _T:
    return replace(tiling, blocks=blocks, variant=tuple(variant.items()))


def programs(platform: Platform, blocks: int, *, cube: bool = False) -> int:
    """CUDA schedules a program for each block. Ascend runs one on each core, which loops over its blocks."""
    if platform.kind == "cuda":
        return min(blocks, 2**31 - 1)
    return min(blocks, platform.cube_cores if cube else platform.cores)


def capacity(platform: Platform, arrays: int) -> int:
    """The values in a tile, for a kernel that holds this many fp32 arrays of that size at once."""
    if platform.kind == "cuda":
        return _CUDA_TILE
    return power_of_two(platform.local_bytes // (4 * arrays) + 1) // 2


def padded(platform: Platform, width: int, itemsize: int = 2) -> int:
    """The columns of a tile that holds whole rows."""
    return max(power_of_two(width), _ASCEND_ALIGNMENT // itemsize if platform.kind == "npu" else 1)


def tile_shape(platform: Platform, width: int, arrays: int, itemsize: int = 2) -> tuple[int, int]:
    """Rows and columns: as much of a row as fits, and then as many rows."""
    values = capacity(platform, arrays)
    columns = min(padded(platform, width, itemsize), values)
    return values // columns, columns


def alignment(platform: Platform, *specs: TensorSpec | None) -> int:
    """A number that divides every width and row stride. Told of it, CUDA moves whole vectors."""
    numbers = [n for spec in specs if spec for n in (spec.shape[-1], *spec.strides[:-1])]
    return math.gcd(_CUDA_VECTOR, *numbers) if platform.kind == "cuda" else 1
