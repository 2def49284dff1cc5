"""A constant bias, in the dtype that an accelerator's library takes."""

import torch

from atb_py.graphs.ir.constants import derive
from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.ops.linear.linear import Linear
from atb_py.tiling.base.spec import TensorSpec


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
