"""Constant weights and biases, in the forms that an accelerator's library takes."""

from functools import partial

import torch

from atb_py.graphs.ir.constants import derive
from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import op_of
from atb_py.graphs.passes.quantizing import row_scales, to_int8
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.ops.linear.linear import Linear
from atb_py.ops.linear.scaled_linear import ScaledLinear
from atb_py.tiling.base.spec import DType, TensorSpec


@rule("bias in the dtype of the product", Linear)
def narrow_bias(node: Node, rewrite: Rewrite) -> None:
    """The library adds only such a bias itself. A checkpoint's 16-bit bias is one, though it is held in fp32."""
    x, weight, bias, residual = node.inputs
    if not (x and bias and bias.constant) or bias.dtype == x.dtype:
        return
    values, dtype = bias.constant.read(), TORCH_DTYPES[x.dtype]
    if torch.equal(values.to(dtype).float(), values.float()):
        narrow = derive(("as", x.dtype), [bias.constant], TensorSpec(bias.shape, x.dtype), lambda b: b.to(dtype))
        rewrite.replace(node.outputs, rewrite.emit(node.op, x, weight, Value.of(narrow), residual))


@rule("int8 weight", Linear)
def int8_weight(node: Node, rewrite: Rewrite) -> None:
    x, weight = node.given[:2]
    if not weight.constant or weight.spec.rank != 2 or not weight.spec.numel or node.input("residual"):
        return
    # Ascend wants the scales in the dtype of the activations.
    sources, dtype = [weight.constant], TORCH_DTYPES[x.dtype]
    scales = derive(("scales", dtype), sources, TensorSpec(weight.shape[:1], x.dtype), partial(row_scales, dtype=dtype))
    rows = derive(("int8 rows", dtype), sources, TensorSpec(weight.shape, DType.INT8), partial(to_int8, dtype=dtype))
    op = ScaledLinear(op_of(node, Linear).swiglu)
    rewrite.replace(node.outputs, rewrite.emit(op, x, Value.of(rows), Value.of(scales), node.input("bias")))
