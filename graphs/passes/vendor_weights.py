"""Constant weights and biases, in the forms that an accelerator's library takes."""

from functools import partial

import torch

from atb_py.graphs.constants import derive
from atb_py.graphs.graph import Node, Value
from atb_py.graphs.passes.rewriting import Rewrite, op_of, rule
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.ops.linear import Linear
from atb_py.ops.scaled_linear import ScaledLinear
from atb_py.tiling._spec import DType, TensorSpec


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
    sources, dtype = [weight.constant], TORCH_DTYPES[x.dtype]
    scales = derive(("row scales", dtype), sources, TensorSpec(weight.shape[:1], x.dtype), partial(_scales, dtype))
    rows = derive(("int8 rows", dtype), sources, TensorSpec(weight.shape, DType.INT8), partial(_to_int8, dtype))
    op = ScaledLinear(op_of(node, Linear).swiglu)
    rewrite.replace(node.outputs, rewrite.emit(op, x, Value.of(rows), Value.of(scales), node.input("bias")))


def _scales(dtype: torch.dtype, weight: torch.Tensor) -> torch.Tensor:
    """In the dtype of the activations, as Ascend wants them."""
    return (torch.maximum(weight.amax(1), -weight.amin(1)).float() / 127).to(dtype)


def _to_int8(dtype: torch.dtype, weight: torch.Tensor) -> torch.Tensor:
    # By slices, so that a large weight is never whole in fp32.
    ratios = (part.float() / _scales(dtype, part)[:, None] for part in weight.split(1024))
    return torch.cat([ratio.nan_to_num_(0).round_().clamp_(-127, 127).to(torch.int8) for ratio in ratios])
