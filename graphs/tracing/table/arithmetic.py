"""Element-wise operators."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from atb_py.graphs.tracing.table.promotion import as_float, exactly, instruction, loosely, result_type, widened
from atb_py.graphs.tracing.table.ranges import range_of
from atb_py.graphs.tracing.table.rows import decline_if, row
from atb_py.tiling.elementwise.elementwise import Opcode

_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x).square(),
    0.5: torch.sqrt,
    -0.5: torch.rsqrt,
    -1: torch.reciprocal,
    -2: lambda x: 1 / (x * x),
}


def _float_function(opcode: Opcode, x: Tensor) -> Tensor:
    return instruction(opcode, x, dtype=as_float(x.dtype))


def _same_type(opcode: Opcode, x: Tensor) -> Tensor:
    decline_if(x.dtype == torch.bool)
    return instruction(opcode, x, dtype=x.dtype)


def _rounding(opcode: Opcode, x: Tensor) -> Tensor:
    return _same_type(opcode if x.is_floating_point() else Opcode.COPY, x)


def _arithmetic(opcode: Opcode, a: Any, b: Any) -> Tensor:
    dtype = as_float(result_type(a, b)) if opcode == Opcode.DIV else result_type(a, b)
    return instruction(opcode, loosely(a, dtype), loosely(b, dtype), dtype=dtype)


def _exact(opcode: Opcode, a: Any, b: Any, dtype: torch.dtype | None = None) -> Tensor:
    common = result_type(a, b)
    return instruction(opcode, exactly(a, common), exactly(b, common), dtype=dtype or common)


def _logical(opcode: Opcode, *operands: Tensor) -> Tensor:
    return instruction(opcode, *operands, dtype=torch.bool)


def _bitwise(on_flags: Callable[[Any, Any], Tensor], opcode: Opcode, a: Any, b: Any) -> Tensor:
    decline_if((dtype := result_type(a, b)).is_floating_point)
    return on_flags(a, b) if dtype == torch.bool else _exact(opcode, a, b)


_less, _greater, _equal = (partial(_exact, op, dtype=torch.bool) for op in (Opcode.LESS, Opcode.GREATER, Opcode.EQUAL))
_not, _and, _or = (partial(_logical, opcode) for opcode in (Opcode.NOT, Opcode.AND, Opcode.OR))


def _unequal(a: Any, b: Any) -> Tensor:
    return _not(_equal(a, b))


for _name in ("sqrt", "rsqrt", "exp", "log", "log1p", "sin", "cos", "tan", "tanh", "sigmoid", "silu", "erf"):
    row(_name)(partial(_float_function, Opcode[_name.upper()]))
for _name in ("neg", "abs", "relu"):
    row(_name)(partial(_same_type, Opcode[_name.upper()]))
row("floor")(partial(_rounding, Opcode.FLOOR))
row("ceil")(partial(_rounding, Opcode.CEIL))
row("mul.Tensor mul.Scalar")(partial(_arithmetic, Opcode.MUL))
row("div.Tensor div.Scalar")(partial(_arithmetic, Opcode.DIV))
row("reciprocal")(partial(_arithmetic, Opcode.DIV, 1))
row("maximum clamp_min clamp_min.Tensor")(partial(_exact, Opcode.MAXIMUM))
row("minimum clamp_max clamp_max.Tensor")(partial(_exact, Opcode.MINIMUM))
row("lt.Tensor lt.Scalar")(_less)
row("gt.Tensor gt.Scalar")(_greater)
row("eq.Tensor eq.Scalar")(_equal)
row("ne.Tensor ne.Scalar")(_unequal)
row("le.Tensor le.Scalar")(lambda a, b: _or(_less(a, b), _equal(a, b)))
row("isnan")(lambda x: _unequal(x, x))
row("isinf")(lambda x: _equal(widened(x).abs(), torch.inf))
row("logical_not")(_not)
row("logical_and")(_and)
row("logical_or")(_or)
row("logical_xor")(lambda a, b: _unequal(_not(a), _not(b)))
row("bitwise_and.Tensor bitwise_and.Scalar")(partial(_bitwise, _and, Opcode.BITWISE_AND))
row("bitwise_or.Tensor bitwise_or.Scalar")(partial(_bitwise, _or, Opcode.BITWISE_OR))
row("bitwise_xor.Tensor bitwise_xor.Scalar")(partial(_bitwise, _unequal, Opcode.BITWISE_XOR))


@row("ge.Tensor ge.Scalar")
def _at_least(a: Tensor, b: Any) -> Tensor:
    if type(b) is int and (found := range_of(a)) and found.start >= b:
        return torch.ones_like(a, dtype=torch.bool)
    return _or(_greater(a, b), _equal(a, b))


@row("bitwise_not")
def _invert(x: Tensor) -> Tensor:
    decline_if(x.is_floating_point())
    return _not(x) if x.dtype == torch.bool else instruction(Opcode.SUB, -1, x, dtype=x.dtype)


def _scaled_sum(opcode: Opcode, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    flags = [type(x) is bool or getattr(x, "dtype", None) == torch.bool for x in (a, b)]
    decline_if(opcode == Opcode.SUB and any(flags))
    if alpha == 1:
        return _arithmetic(opcode, a, b)
    dtype = result_type(a, b)
    decline_if(all(flags) or (isinstance(alpha, float) and not dtype.is_floating_point))
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    scaled = (b.to(wide) if isinstance(b, Tensor) else b) * alpha
    return instruction(opcode, loosely(a, dtype), loosely(scaled, dtype), dtype=dtype)


row("add.Tensor add.Scalar")(partial(_scaled_sum, Opcode.ADD))
row("sub.Tensor sub.Scalar")(partial(_scaled_sum, Opcode.SUB))
row("rsub.Tensor rsub.Scalar")(lambda a, b, alpha=1: _scaled_sum(Opcode.SUB, b, a, alpha))


@row("div.Tensor_mode div.Scalar_mode")
def _divide(a: Any, b: Any, *, rounding_mode: str | None) -> Tensor:
    decline_if(rounding_mode == "trunc")
    return _floor_divide(a, b) if rounding_mode else _arithmetic(Opcode.DIV, a, b)


@row("floor_divide floor_divide.Scalar")
def _floor_divide(a: Any, b: Any) -> Tensor:
    """Only by a positive number, as a kernel could not refuse a zero."""
    decline_if(isinstance(b, Tensor) or result_type(a, b).is_floating_point or type(b) is bool or b <= 0)
    return _exact(Opcode.FLOOR_DIVIDE, a, b)


@row("remainder.Scalar remainder.Tensor")
def _remainder(a: Tensor, b: Any) -> Tensor:
    quotient = _floor_divide(a, b)
    return a.to(quotient.dtype) - quotient * b  # type: ignore[no-any-return]


@row("pow.Tensor_Scalar")
def _power(x: Tensor, exponent: Any) -> Tensor:
    dtype = result_type(x, exponent)
    decline_if(exponent not in _POWERS or x.dtype == torch.bool or (exponent < 0 and not dtype.is_floating_point))
    return _POWERS[exponent](x.to(dtype))


@row("expm1")
def _expm1(x: Tensor) -> Tensor:
    """This form keeps the digits of a small result."""
    wide = widened(x)
    return ((wide * 0.5).tanh() * (wide.exp() + 1)).to(as_float(x.dtype))


@row("gelu")
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    decline_if(approximate not in ("none", "tanh"))
    return _float_function(Opcode.GELU if approximate == "none" else Opcode.GELU_TANH, x)


@row("clamp clamp.Tensor")
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    decline_if(min is None and max is None)
    x = x if min is None else _exact(Opcode.MAXIMUM, x, min)
    return x if max is None else _exact(Opcode.MINIMUM, x, max)


@row("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(condition: Tensor, a: Any, b: Any) -> Tensor:
    decline_if(condition.dtype != torch.bool)
    dtype = result_type(a, b)
    return instruction(Opcode.SELECT, condition, exactly(a, dtype), exactly(b, dtype), dtype=dtype)


@row("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    decline_if(isinstance(value, Tensor) and value.ndim)
    return _where(mask, exactly(value, x.dtype), x)
