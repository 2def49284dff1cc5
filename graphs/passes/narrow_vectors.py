"""A constant bias or gamma, in the dtype of the activations, as an accelerator's library takes no other.

A checkpoint's 16-bit vector fits that exactly, though it is held in fp32.
"""

from functools import partial

import torch

from atb_py.graphs.ir.constants import derive
from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.rewriting import Rewrite, Rule
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.ops.linear.linear import Linear
from atb_py.ops.norms.rms_norm import RmsNorm
from atb_py.tiling.base.spec import TensorSpec


def _narrow(name: str, node: Node, rewrite: Rewrite) -> None:
    x, vector = node.given[0], node.input(name)
    if not (vector and vector.constant) or vector.dtype == x.dtype:
        return
    values, dtype = vector.constant.read(), TORCH_DTYPES[x.dtype]
    if torch.equal(values.to(dtype).float(), values.float()):
        narrow = derive(("as", x.dtype), [vector.constant], TensorSpec(vector.shape, x.dtype), lambda v: v.to(dtype))
        inputs = dict(zip(node.op.input_names, node.inputs, strict=True)) | {name: Value.of(narrow)}
        rewrite.replace(node.outputs, rewrite.emit(node.op, *inputs.values()))


RULES = (
    Rule("bias in the dtype of the product", Linear, partial(_narrow, "bias")),
    Rule("gamma in the dtype of the norm", RmsNorm, partial(_narrow, "gamma")),
)
