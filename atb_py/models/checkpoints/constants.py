"""A model's weights, offered to the graph as constants. Nothing is read until a plan needs it."""

import math
import re
import warnings
from collections import Counter
from typing import NamedTuple

import torch

from atb_py.graphs.ir.constants import CodedConstant, Constant
from atb_py.kernels.coded import Coding
from atb_py.models.stored import FLOATS, Stored, Tensors, order_name
from atb_py.tiling.base.spec import TensorSpec

_IN_LAYER = re.compile(r"\.\d+\.")


class Dtypes(NamedTuple):
    """Of matrices. Vectors are small, and stay in fp32."""

    floats: torch.dtype
    codes: torch.dtype  # of the values that a reader other than a product gets, such as an embedding's rows
    keeps_own: bool  # floats beside codes stay as the file has them

    def of(self, stored: Stored) -> torch.dtype:
        if isinstance(stored.form, Coding):
            return self.codes
        if len(stored.shape) < 2:
            return torch.float32
        return stored.form if self.keeps_own and stored.form in FLOATS and not stored.widened else self.floats


def default_dtype(tensors: Tensors) -> torch.dtype:
    """That of the projections, which are the bulk of any checkpoint. Beside codes, 16 bits are plenty."""
    matrices = {name: stored for name, stored in tensors.items() if len(stored.shape) == 2 and _IN_LAYER.search(name)}
    queries = (stored for name, stored in matrices.items() if name.endswith("q_proj.weight"))
    first = next(queries, None) or max(matrices.values(), key=lambda stored: min(stored.shape), default=None)
    if first and first.is_quantized:
        halves = (stored.form for stored in tensors.values() if stored.form in FLOATS[1:])
        return torch.bfloat16 if next(halves, None) == torch.bfloat16 else torch.float16
    return next((dtype for dtype in FLOATS if first and dtype == first.form), torch.float32)


def as_constants(weights: Tensors, dtypes: Dtypes) -> dict[str, Constant]:
    _warn_of_widening(weights, dtypes.floats)
    distinct = {stored: _constant(stored, dtypes.of(stored)) for stored in weights.values()}  # some are tied
    constants = {name: distinct[stored] for name, stored in weights.items()}
    # Projections of one input mostly have one order. With one constant for it, they still become one product.
    orders: dict[bytes, Constant] = {}
    for name, stored in weights.items():
        if stored.order is not None:
            order = Constant(TensorSpec(stored.order.shape, torch.int32), stored.order.int)
            constants[order_name(name)] = orders.setdefault(stored.order.numpy().tobytes(), order)
    return constants


def stored_bytes(constant: Constant) -> int:
    if not isinstance(constant, CodedConstant):
        return constant.spec.nbytes
    (*rows, depth), coding = constant.spec.shape, constant.coding
    factors = sum(factor.count(depth) * factor.dtype.itemsize for factor in coding.factors.all)
    return math.prod(rows) * (depth * coding.codes.bits // 8 + factors)


def _constant(stored: Stored, dtype: torch.dtype) -> Constant:
    spec = TensorSpec(stored.shape, dtype)
    if isinstance(stored.form, Coding):
        return CodedConstant(spec, stored.form, stored.coded)
    return Constant(spec, lambda: stored.tensor().to(dtype))


def _warn_of_widening(weights: Tensors, dtype: torch.dtype) -> None:
    sizes = Counter[str]()
    for stored in dict.fromkeys(weights.values()):
        if stored.widened:
            sizes[stored.widened] += math.prod(stored.shape) * dtype.itemsize
    for reason, size in sizes.items():
        name = str(dtype).removeprefix("torch.")
        warnings.warn(f"some weights are widened to {name}, and take {size / 1e6:,.1f} MB, as {reason}", stacklevel=4)
