"""What the tilings share on CUDA and Ascend: the sizes and shapes of tiles.

A tile is what the registers of an SM hold well, or what fits the unified buffer of an Ascend core.
"""

import math
from collections.abc import Sequence
from typing import Any

from atb_py.tiling.base.platform import Platform, ceil_div, power_of_two
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.strided import merge_axes

A100 = Platform("cuda", 108, 163 << 10)
H100 = Platform("cuda", 132, 227 << 10)
B200 = Platform("cuda", 148, 227 << 10)
ASCEND_910B = Platform("npu", 40, 192 << 10, cube_cores=20)

_CUDA_TILE = 2048  # values: 16 to each thread of four warps
_CUDA_VECTOR = 8  # 16-bit values in the widest load
_CUDA_REGISTERS = 255  # that a thread may have, in a block of up to eight warps
_ASCEND_ALIGNMENT = 32  # bytes, of each row in the unified buffer
_TRANSPOSED_COLUMNS = 64  # of a tile that is read down and written across, so that both meet whole cache lines
_MIN_WIDTH = 8  # narrower rows are joined where they can be


def programs(platform: Platform, blocks: int, *, cube: bool = False) -> int:
    """CUDA schedules a program for each block. Ascend runs one on each core, which loops over its blocks."""
    if platform.kind == "cuda":
        return min(blocks, 2**31 - 1)
    return min(blocks, platform.cube_cores if cube else platform.cores)


def capacity(platform: Platform, arrays: int) -> int:
    """The values in a tile, for a kernel that holds this many fp32 arrays of that size at once.

    >>> capacity(Platform("npu", 40, 192 << 10), arrays=12)
    4096
    """
    if platform.kind == "cuda":
        return _CUDA_TILE
    return power_of_two(platform.local_bytes // (4 * arrays) + 1) // 2


def without_spills(platform: Platform) -> dict[str, int]:
    """For the variant of a kernel that CUDA's assembler would spill a few values of, to fit one more block on an SM."""
    return {"maxnreg": _CUDA_REGISTERS} if platform.kind == "cuda" else {}


def _padded(platform: Platform, width: int, itemsize: int = 2) -> int:
    """The columns of a tile that holds whole rows."""
    return max(power_of_two(width), _ASCEND_ALIGNMENT // itemsize if platform.kind == "npu" else 1)


def tile_shape(platform: Platform, width: int, arrays: int, itemsize: int = 2) -> tuple[int, int]:
    """Rows and columns: as much of a row as fits, and then as many rows.

    >>> tile_shape(Platform("npu", 40, 192 << 10), width=1000, arrays=12)
    (4, 1024)
    """
    values = capacity(platform, arrays)
    columns = min(_padded(platform, width, itemsize), values)
    return values // columns, columns


def alignment(platform: Platform, *specs: TensorSpec | None) -> int:
    """A number that divides every width and row stride. Told of it, CUDA moves whole vectors.

    >>> alignment(Platform("cuda", 132, 228 << 10), TensorSpec([4, 12], "float16"))
    4
    """
    numbers = [n for spec in specs if spec for n in (spec.shape[-1], *spec.strides[:-1])]
    return math.gcd(_CUDA_VECTOR, *numbers) if platform.kind == "cuda" else 1


def flat_variant(platform: Platform) -> dict[str, int]:
    """ALIGN and PARTS, with which `part_of_span` moves whole vectors of a run whose length may be any number.

    >>> flat_variant(Platform("cuda", 132, 228 << 10))
    {'ALIGN': 8, 'PARTS': 2}
    """
    return {"ALIGN": _CUDA_VECTOR, "PARTS": 2} if platform.kind == "cuda" else {"ALIGN": 1, "PARTS": 1}


def head_tile(platform: Platform, *specs: TensorSpec | None) -> dict[str, int]:
    """The variant's HEADS and COLUMNS, for tensors that end in [heads, width].

    >>> head_tile(Platform("npu", 40, 192 << 10), TensorSpec([5, 24, 128], "float16"))
    {'HEADS': 16, 'COLUMNS': 128}
    """
    heads, width = (max(spec.shape[axis] for spec in specs if spec) for axis in (-2, -1))
    columns = _padded(platform, max(width, 2))
    return {"HEADS": min(power_of_two(heads), max(capacity(platform, arrays=24) // columns, 1)), "COLUMNS": columns}


def rotation_variant(platform: Platform, chunk: int) -> dict[str, int]:
    """CUDA swaps chunks of a power of two by reshaping. Ascend cannot align the buffers of that form.

    >>> rotation_variant(Platform("cuda", 132, 228 << 10), chunk=64)
    {'CHUNK': 64, 'GATHER': False}
    """
    return {"CHUNK": chunk, "GATHER": platform.kind == "npu" or chunk != power_of_two(chunk)}


def strided_tiles(
    platform: Platform, specs: Sequence[TensorSpec], arrays: int
) -> tuple[list[TensorSpec], int, dict[str, Any]]:
    """For tensors of one shape and any strides: the specs as [..., rows, columns], their blocks, and the variant."""
    narrow = specs[0].rank < 2 or specs[0].shape[-1] < _MIN_WIDTH
    specs = merge_axes(*specs) if narrow else specs
    flat = specs[0].rank == 1  # its length may be a count of tokens, and so must decide nothing
    specs = _as_planes(platform, specs)
    *outer, count, width = specs[0].shape
    steps = [_step(platform, spec) for spec in specs]
    steps[0] = "n" if steps[0] == "0" else steps[0]  # the output is never broadcast, but may be empty
    across = [spec for spec, step in zip(specs, steps, strict=True) if step == "1"]
    down = [_swapped(spec, -1) for spec, step in zip(specs, steps, strict=True) if step == "t"]
    if platform.kind == "npu" and "n" in steps:
        arrays *= 8  # each value of a strided row takes an aligned place of its own
    widest = min(width, _TRANSPOSED_COLUMNS) if down else width
    rows, columns = (1, capacity(platform, arrays)) if flat else tile_shape(platform, widest, arrays, itemsize=1)
    variant: dict[str, Any] = {"ROWS": rows, "COLUMNS": columns, "ALIGN": 1, "PARTS": 1}
    if across:
        variant |= flat_variant(platform) if flat else {"ALIGN": alignment(platform, *across)}
    variant["ROW_ALIGN"] = alignment(platform, *down) if down else 1
    blocks = math.prod(outer) * ceil_div(count, rows) * ceil_div(width, columns)
    return specs, blocks, variant | {f"STEP_{i}": step for i, step in enumerate(steps)}


def _as_planes(platform: Platform, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """With the leading axes merged. On CUDA, the rows are the axis along which a transposed tensor lies."""
    leading = merge_axes(*(TensorSpec(spec.shape[:-1], spec.dtype, spec.strides[:-1]) for spec in specs))
    if leading[0].numel == 1:  # the stride of a lone row must not spoil the alignment
        leading = [TensorSpec((1,), spec.dtype, (0,)) for spec in specs]
    planes = [
        TensorSpec((*front.shape, spec.shape[-1]), spec.dtype, (*front.strides, spec.strides[-1]))
        for front, spec in zip(leading, specs, strict=True)
    ]
    axes = [spec.strides.index(1) for spec in planes if spec.strides[-1] > 1 and 1 in spec.strides]
    return [_swapped(spec, axes[0]) for spec in planes] if axes and platform.kind == "cuda" else planes


def _swapped(spec: TensorSpec, axis: int) -> TensorSpec:
    """That axis changes places with the rows."""
    shape, strides = list(spec.shape), list(spec.strides)
    for numbers in (shape, strides):
        numbers[axis], numbers[-2] = numbers[-2], numbers[axis]
    return TensorSpec(shape, spec.dtype, strides)


def _step(platform: Platform, spec: TensorSpec) -> str:
    """How a tile lies in it, in the words of `tile_of`."""
    transposed = platform.kind == "cuda" and spec.strides[-2] == 1
    return {0: "0", 1: "1"}.get(spec.strides[-1], "t" if transposed else "n")
