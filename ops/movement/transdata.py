"""Transdata: between a plain matrix and the tiles of Ascend's NZ format."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Choice, Param, unsupported
from atb_py.ops.elementwise.fill import Scalar
from atb_py.ops.movement.concat import Concat
from atb_py.ops.movement.reshape import Expand
from atb_py.ops.movement.slice import Narrow
from atb_py.ops.movement.transpose import Transpose
from atb_py.ops.movement.views import columns, reshaped
from atb_py.tiling.base.platform import ceil_div, round_up
from atb_py.tiling.base.spec import FLOATS, DType

_ROWS = 16  # of a tile


class TransdataParam(Param):
    """x [m, n] or [b, m, n] -> [b, ceil(n / w), m rounded up to 16, w], padded with zeros; w is 16, or 32 for int8.

    nz[b, j // w, i, j % w] = x[b, i, j]. On the way back, `out_crops` gives m and n, and the result is [b, m, n].

    >>> atb.Operation(atb.TransdataParam("nd_to_fractal_nz")).forward([ones(3, 20).half()])[0].shape
    torch.Size([1, 2, 16, 16])
    """

    class TransdataType(Choice):
        UNDEFINED = 0
        FRACTAL_NZ_TO_ND = 1
        ND_TO_FRACTAL_NZ = 2

    transdata_type: TransdataType = TransdataType.UNDEFINED
    out_crops: list[int] = Field(default_factory=lambda: [0, 0])

    def _bind(self) -> Binding:
        if not self.transdata_type:
            raise unsupported("transdata_type", self.transdata_type)
        if self.transdata_type == self.TransdataType.ND_TO_FRACTAL_NZ:
            return Binding(ToNz(), ToNz.inputs)
        expect(len(self.out_crops) == 2 and min(self.out_crops) > 0, "out_crops", "m and n, above 0", self.out_crops)
        return Binding(FromNz(*self.out_crops), FromNz.inputs)


def piece_width(dtype: DType) -> int:
    """The columns of a tile."""
    return 32 if dtype == DType.INT8 else 16


@dataclass(frozen=True)
class ToNz(Composed):
    inputs = ("x",)

    @property
    def name(self) -> str:
        return "Transdata"

    def compose(self, emit: Emitter, x: Value) -> list[Value]:
        check.dtypes([*FLOATS, DType.INT8], x=x.spec)
        expect(x.spec.rank in (2, 3), "x", "shape [m, n] or [b, m, n]", x.spec)
        width, x = piece_width(x.dtype), reshaped(emit, x, *(1, *x.shape)[-3:])
        x = _padded(emit, _padded(emit, x, 2, width), 1, _ROWS)
        return emit(Transpose((0, 2, 1, 3)), reshaped(emit, x, *x.shape[:2], x.shape[2] // width, width))


def _padded(emit: Emitter, x: Value, axis: int, multiple: int) -> Any:
    if not (missing := -x.shape[axis] % multiple):
        return x
    [zeros] = emit(Expand((*x.shape[:axis], missing, *x.shape[axis + 1 :])), *emit(Scalar(0, x.dtype)))
    return emit(Concat(axis, 2), x, zeros)[0]


@dataclass(frozen=True)
class FromNz(Composed):
    inputs = ("x",)

    rows: int
    width: int

    @property
    def name(self) -> str:
        return "Transdata"

    def compose(self, emit: Emitter, x: Value) -> list[Value]:
        check.dtypes([*FLOATS, DType.INT8], x=x.spec)
        piece = piece_width(x.dtype)
        pieces, rows = ceil_div(self.width, piece), round_up(self.rows, _ROWS)
        check.shape("x", x.spec, "b", pieces, rows, piece)
        whole = reshaped(emit, emit(Transpose((0, 2, 1, 3)), x)[0], x.shape[0], rows, pieces * piece)
        return emit(Narrow(1, 0, self.rows), *columns(emit, whole, self.width))


def plain_weight(emit: Emitter, weight: Value, *, stacked: bool = False) -> Any:
    """A matrix or a stack of them, from itself or from Transdata's result for it, if that needed no padding."""
    if weight.spec.rank != 4 or not (stacked or weight.shape[0] == 1):
        return weight
    _, pieces, rows, piece = weight.shape
    [matrices] = emit(FromNz(rows, pieces * piece), weight)
    return matrices if stacked else reshaped(emit, matrices, rows, pieces * piece)
