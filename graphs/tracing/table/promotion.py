"""One element-wise instruction on tensors and numbers, in the dtype that torch would give it."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from atb_py.graphs.ir.sizes import Size
from atb_py.graphs.tracing.table.rows import apply, decline_if
from atb_py.graphs.tracing.traced import Traced
from atb_py.ops.elementwise.arange import Arange
from atb_py.ops.elementwise.elementwise import Elementwise, constant
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.elementwise.elementwise import Instruction, Opcode


def result_type(a: Any, b: Any) -> torch.dtype:
    kinds: list[Any] = [
        (x.dtype, min(x.ndim, 1)) if isinstance(x, Tensor) else int if type(x) is Size else type(x) for x in (a, b)
    ]
    return _result_type(torch.get_default_dtype(), *kinds)


@cache
def _result_type(_default: torch.dtype, *kinds: Any) -> torch.dtype:
    with torch._C._DisableTorchDispatch():
        a, b = (kind() if callable(kind) else torch.empty([1] * kind[1], dtype=kind[0], device="cpu") for kind in kinds)
        return torch.result_type(a, b)


def as_float(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()


def widened(x: Tensor) -> Tensor:
    """For a formula in fp32, which would drop the digits of a float64, or the imaginary part of a complex number."""
    decline_if(x.dtype == torch.float64 or x.is_complex())
    return x.float()


def tensor_of(size: int) -> Tensor:
    """A symbolic size as a value of the graph, which ties the plan to no one value of it."""
    return apply(Arange(size, 1)).squeeze(0)


def exactly(x: Any, dtype: torch.dtype) -> Any:
    """An operand as torch rounds or wraps it, for where a difference in the last place would change the answer."""
    if isinstance(x, Tensor | Size):
        return _tensor(x).to(dtype)
    decline_if(dtype.is_complex or isinstance(x, complex))
    if not dtype.is_floating_point and dtype != torch.bool:
        decline_if(not torch.iinfo(dtype).min <= x <= torch.iinfo(dtype).max)
    with torch._C._DisableTorchDispatch():
        return torch.tensor(x, dtype=dtype, device="cpu").item()


def loosely(x: Any, dtype: torch.dtype) -> Any:
    """An operand of arithmetic, which the kernel widens itself."""
    if isinstance(x, Tensor) and (x.dtype == torch.float64 or (dtype.is_floating_point and not x.is_floating_point())):
        return _tensor(x).to(dtype) if x.dtype == torch.float64 or dtype != torch.float32 else x
    return tensor_of(x) if type(x) is Size else x


def _tensor(x: Any) -> Tensor:
    """Torch casts a captured tensor once, at no cost to the plan."""
    if type(x) is Size:
        return tensor_of(x)
    return x.source if isinstance(x, Traced) and x.source is not None and x.ndim == 0 else x


def instruction(opcode: Opcode, *operands: Any, dtype: torch.dtype) -> Traced:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    numbers = [x for x in operands if not isinstance(x, Tensor)]
    decline_if(not tensors or any(isinstance(x, complex) for x in numbers))
    inputs, constants = iter(range(len(tensors))), iter(range(len(tensors), len(operands)))
    registers = [next(inputs if isinstance(x, Tensor) else constants) for x in operands]
    program = (*map(constant, numbers), Instruction(opcode, *registers))
    op = Elementwise(len(tensors), program, floating=not all(isinstance(x, int) for x in numbers))
    # The usual dtype goes unsaid, so that fusions recognise the op.
    usual = op.result_dtype([TensorSpec([1] * x.ndim, x.dtype) for x in tensors])
    return apply(op if usual == DType.of(dtype) else replace(op, dtype=DType.of(dtype)), *tensors)
