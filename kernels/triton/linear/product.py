"""out = activation(x @ weight^T * column_scales + bias) + residual, for experts and for quantized weights."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import triton
import triton.language as tl
from atb_py.kernels.triton.common.kernel import Kernel, offsets
from atb_py.kernels.triton.common.programs import define, has_formulas, statements
from atb_py.kernels.triton.common.tiles import at, blocks, column_span, read, row_span, size, write
from atb_py.kernels.triton.linear.unpacking import numbers, scaled
from atb_py.tiling.linear.product import ProductTiling

T = offsets(
    ProductTiling,
    "x weight scales fine_scales mins fine_mins column_scales bias residual order tiles out "
    "format decoding activation gated few",
)

activate: Callable[..., Any]  # of the sums of both halves, and t. Each copy of `product` is given its own


@triton.jit
def _rows(order, tiles, t, tile, ROWS: tl.constexpr):
    """A tile's matrix, its rows as they are numbered through, and how many of those are real."""
    if tiles is None:
        matrix, begin, end = tl.zeros((), tl.int64), tile * ROWS, size(t, T.x, 1)
    else:
        fields = at(tiles, t, T.tiles, 1, tile)
        matrix, begin, end = tl.load(fields).to(tl.int64), tl.load(fields + 1), tl.load(fields + 2)
    rows = tl.minimum(begin + tl.arange(0, ROWS)[:, None], end - 1).to(tl.int32)
    if order is not None:
        rows = tl.load(order + tl.maximum(rows, 0))
    return matrix, rows, end - begin


@triton.jit
def _finished(sums, column_scales, bias, t, matrix, weight_rows):
    if column_scales is not None:
        sums *= tl.load(at(column_scales, t, T.column_scales, 1, matrix, weight_rows)).to(tl.float32)
    if bias is not None:
        sums += tl.load(at(bias, t, T.bias, 1, matrix, weight_rows)).to(tl.float32)
    return sums


def product(
    x, weight, scales, fine_scales, mins, fine_mins, column_scales, bias, residual, order, tiles, out, t,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, KIND: tl.constexpr, STEP: tl.constexpr,
    SPAN: tl.constexpr, GATED: tl.constexpr, WIDE: tl.constexpr,
    ALIGN: tl.constexpr, WEIGHT_ALIGN: tl.constexpr, SPANS_ALIGN: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = tl.float32 if WIDE else x.dtype.element_ty
    depth, width = size(t, T.x, 2, ALIGN).to(tl.int32), size(t, T.out, 2, ALIGN)
    choices, matrices = size(t, T.x, 1).to(tl.int32), size(t, T.weight, 0)
    down = blocks(t) // tl.cdiv(width, COLUMNS)
    for block in range(tl.program_id(0), blocks(t), tl.num_programs(0)):
        # Rows run fastest, and so share a tile of the weight while it is in the cache.
        expert, rows, count = _rows(order, tiles, t, block % down, ROWS)
        if count > 0:
            matrix, first_column = tl.minimum(expert, matrices - 1), block // down * COLUMNS
            gates = tl.minimum(first_column + tl.arange(0, COLUMNS)[:, None], width - 1)
            inputs = at(x, t, T.x, ALIGN, rows // choices, rows % choices)
            sums, ups = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
            for first in range(0, depth, DEPTH):
                places = first + tl.arange(0, DEPTH)[None, :]
                left = tl.load(inputs + places, places < depth, other=0).to(dtype)
                for half in tl.static_range(1 + GATED):
                    own = gates + half * width
                    right = numbers(weight, t, matrix, own, first, DEPTH, KIND, STEP, WEIGHT_ALIGN)
                    if scales is not None:
                        own += matrix * size(t, T.weight, 1)
                        right = scaled(right, scales, fine_scales, mins, fine_mins, t, own, first, SPAN, SPANS_ALIGN)
                    if half:
                        ups = tl.dot(left, tl.trans(right.to(dtype)), ups, input_precision="ieee")
                    else:
                        sums = tl.dot(left, tl.trans(right.to(dtype)), sums, input_precision="ieee")

            columns, in_columns = column_span(first_column, width, COLUMNS)
            gates = tl.minimum(columns, width - 1)
            if GATED:
                ups = _finished(ups, column_scales, bias, t, matrix, gates + width)
            y = activate(_finished(sums, column_scales, bias, t, matrix, gates), ups, t)  # noqa: F821
            y = tl.where(expert < matrices, y, 0.0)
            _, in_rows = row_span(0, count, ROWS)
            if residual is not None:
                skipped = at(residual, t, T.residual, ALIGN, rows // choices, rows % choices)
                y += read(skipped + columns, in_rows & in_columns)
            write(at(out, t, T.out, ALIGN, rows // choices, rows % choices) + columns, y, in_rows & in_columns)


def _for_tiling(tiling: ProductTiling) -> Any:
    inputs = ["gate", "up"][: 1 + tiling.gated]
    lines = statements(inputs, tiling.activation, T.activation)
    return _with_activation("\n    ".join(["def activate(gate, up, t):", *lines, f"return r{len(lines) - 1}\n"]))


@cache
def _with_activation(source: str) -> Any:
    copy = FunctionType(product.__code__, {**globals(), "activate": define("activate", source)})
    copy.__annotations__ = product.__annotations__
    return triton.jit(copy)


KERNEL = Kernel(T, _for_tiling, lambda t: has_formulas(t.activation), cube=True)
