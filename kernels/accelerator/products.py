"""Lowers a matrix product for an accelerator: a call of the vendor's library, and our kernels around it."""

import math

from atb_py.kernels.accelerator.vendor import Vendor
from atb_py.kernels.lowering import Lowering
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.elementwise.elementwise import SWIGLU, ElementwiseTiling, Instruction, Opcode
from atb_py.tiling.elementwise.swiglu import SwigluTiling
from atb_py.tiling.linear.linear import LinearTiling

_FIELDS = ("x", "weight", "scales", "bias", "residual", "out", "depth", "matrices", "activation", "gated", "fast")


def is_plain(tiling: LinearTiling) -> bool:
    """Whether `lower_product` knows this mode."""
    weights = (DType.INT8,) if tiling.scales else FLOATS
    floats = all(spec.dtype in FLOATS for spec in (tiling.x, tiling.bias, tiling.out) if spec)
    return tiling.sets_only(_FIELDS) and floats and tiling.weight.dtype in weights


def lower_product(emit: Lowering, tiling: LinearTiling, vendor: Vendor) -> None:
    x, weight, scales, bias, residual, out = (getattr(tiling, name) for name in _FIELDS[:6])
    if scales:
        weight = _combine(emit, Opcode.MUL, weight, emit.reshape(scales, scales.numel, 1), _like(emit, weight, x.dtype))

    late_bias = bias and bias.dtype != x.dtype
    # What is added afterwards may cancel the product, which therefore must not be rounded first.
    dtype = DType.FLOAT32 if late_bias or residual else x.dtype
    shape = (*x.shape[:2], weight.shape[1])
    y = emit.temporary(TensorSpec(shape, dtype)) if late_bias or residual or tiling.activation else out
    emit.call("torch: matmul", vendor.matmul, x, weight, None if late_bias else bias, y)

    if late_bias:
        bias = bias.strided((shape[0], 1, shape[2]), (bias.strides[0], 0, 1))
        y = _combine(emit, Opcode.ADD, y, bias, _like(emit, y, dtype) if residual or tiling.activation else out)
    if tiling.activation:
        y = activate(emit, tiling, y, _like(emit, out, dtype) if residual else out)
    if residual:
        _combine(emit, Opcode.ADD, y, residual, out)


def activate(emit: Lowering, tiling: LinearTiling, y: View, out: View) -> View:
    rows, columns = math.prod(out.shape[:2]), out.shape[2]
    if tiling.gated and tiling.activation == SWIGLU:
        emit.launch(SwigluTiling(x=emit.rows(y, rows, 2 * columns), out=emit.rows(out, rows, columns)))
    else:
        parts = tuple(y.narrow(2, part * columns, columns) for part in range(1 + tiling.gated))
        emit.launch(ElementwiseTiling(out=out, inputs=parts, program=tiling.activation, integers=False))
    return out


def _like(emit: Lowering, view: View, dtype: DType) -> View:
    return emit.temporary(TensorSpec(view.shape, dtype))


def _combine(emit: Lowering, opcode: Opcode, a: View, b: View, out: View) -> View:
    inputs = a.expand(out.shape), b.expand(out.shape)
    emit.launch(ElementwiseTiling(out=out, inputs=inputs, program=(Instruction(opcode, 0, 1),), integers=False))
    return out
