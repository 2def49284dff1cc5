"""Kernels over tensors of one shape and any strides. A block is a tile of the last two axes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from atb_py.tiling.accelerator.tiles import alignment, capacity, decided, tile, tile_shape
from atb_py.tiling.base.platform import Platform, ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.strided import merge_axes
from atb_py.tiling.base.struct import Tiling
from atb_py.tiling.elementwise.elementwise import ElementwiseTiling
from atb_py.tiling.movement.strided_copy import StridedCopyTiling

_MIN_WIDTH = 8  # narrower rows are joined where they can be


@tile.register
def _elementwise(tiling: ElementwiseTiling, platform: Platform) -> Tiling:
    # The compiler reuses the buffer of a dead register, so few beyond the inputs are live. Integers are twice as wide.
    arrays = (12 + 3 * len(tiling.inputs)) * (2 if tiling.integers else 1)
    (out, *inputs), blocks, variant = _divide(platform, [tiling.out, *tiling.inputs], arrays)
    return decided(replace(tiling, out=out, inputs=tuple(inputs)), blocks, **variant)


@tile.register
def _strided_copy(tiling: StridedCopyTiling, platform: Platform) -> Tiling:
    (out, x), blocks, variant = _divide(platform, [tiling.out, tiling.x], arrays=8)
    return decided(replace(tiling, x=x, out=out), blocks, **variant)


def _divide(
    platform: Platform, specs: Sequence[TensorSpec], arrays: int
) -> tuple[list[TensorSpec], int, dict[str, Any]]:
    """The specs as [..., rows, columns], their blocks, and the variant."""
    narrow = specs[0].rank < 2 or specs[0].shape[-1] < _MIN_WIDTH
    specs = merge_axes(*specs) if narrow else specs
    flat = specs[0].rank == 1  # its length may be a count of tokens, and so must decide nothing
    leading = merge_axes(*(TensorSpec(spec.shape[:-1], spec.dtype, spec.strides[:-1]) for spec in specs))
    if leading[0].numel == 1:  # the stride of a lone row must not spoil the alignment
        leading = [TensorSpec((1,), spec.dtype, (0,)) for spec in specs]
    specs = [
        TensorSpec((*front.shape, spec.shape[-1]), spec.dtype, (*front.strides, spec.strides[-1]))
        for front, spec in zip(leading, specs, strict=True)
    ]
    *outer, count, width = specs[0].shape
    steps = [{0: "0", 1: "1"}.get(spec.strides[-1], "n") for spec in specs]
    steps[0] = "n" if steps[0] == "0" else steps[0]  # the output is never broadcast, but may be empty
    if platform.kind == "npu" and "n" in steps:
        arrays *= 8  # each value of a strided row takes an aligned place of its own
    rows, columns = (1, capacity(platform, arrays)) if flat else tile_shape(platform, width, arrays, itemsize=1)
    align = 1 if flat else alignment(platform, *(spec for spec in specs if spec.strides[-1] == 1))
    blocks = math.prod(outer) * ceil_div(count, rows) * ceil_div(width, columns)
    variant = {"ROWS": rows, "COLUMNS": columns, "ALIGN": align if "1" in steps else 1}
    return specs, blocks, variant | {f"STEP_{i}": step for i, step in enumerate(steps)}
