"""Lets torch compute with our symbolic sizes, in C++ and in its meta kernels: the node inside a `torch.SymInt`.

Torch's own node builds sympy expressions. This one holds a number or a Size, which decides each comparison at once.
"""

import math
import operator
from collections.abc import Callable
from typing import Any


def _applying(function: Callable[..., Any]) -> Callable[..., "SymbolNode"]:
    return lambda *nodes: SymbolNode(function(*[node.value for node in nodes]))


def _applying_each(*functions: Callable[..., Any]) -> list[Callable[..., "SymbolNode"]]:
    return [_applying(function) for function in functions]


def _reading(convert: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda node, *_place: convert(node.value)


def _extreme(relation: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    """A tie goes to the symbol, so that max(1, n) holds for every n and not just for those above 1."""

    def choose(a: Any, b: Any) -> Any:
        a, b = (b, a) if isinstance(a, int) else (a, b)
        return a if relation(a, b) else b

    return choose


larger, smaller = _extreme(operator.ge), _extreme(operator.le)


class SymbolNode:
    def __init__(self, value: Any) -> None:
        self.value = value

    def wrap_int(self, value: Any) -> "SymbolNode":
        return SymbolNode(value)

    wrap_float = wrap_bool = wrap_int

    is_bool = _reading(lambda value: isinstance(value, bool))
    is_float = _reading(lambda value: isinstance(value, float))
    is_int = _reading(lambda value: not isinstance(value, bool | float))
    maybe_as_int = _reading(lambda value: value if isinstance(value, int) else None)
    has_hint = is_symbolic = _reading(lambda _: True)
    is_nested_int = is_constant = _reading(lambda _: False)

    int_ = guard_int = _reading(int)
    guard_float = _reading(float)
    bool_ = guard_bool = expect_true = guard_size_oblivious = _reading(bool)
    guard_or_false = guard_or_true = statically_known_true = _reading(bool)
    str = _graph_repr = __repr__ = _reading(repr)

    add, sub, mul, mod, neg = _applying_each(operator.add, operator.sub, operator.mul, operator.mod, operator.neg)
    eq, ne, gt = _applying_each(operator.eq, operator.ne, operator.gt)
    lt, le, ge = _applying_each(operator.lt, operator.le, operator.ge)
    floordiv = int_floordiv = _applying(operator.floordiv)
    truediv = int_truediv = float_truediv = _applying(operator.truediv)
    pow = float_pow = pow_by_natural = _applying(operator.pow)
    sym_and = and_ = _applying(operator.and_)
    sym_or = or_ = _applying(operator.or_)
    sym_not, sym_float, ceil, floor = _applying_each(operator.not_, float, math.ceil, math.floor)
    sym_max, sym_min = _applying(larger), _applying(smaller)
    sym_ite = _applying(lambda condition, a, b: a if condition else b)
    clone = _applying(lambda value: value)

    # Torch asks these only of traced tensors and of their meta twins, which all pass for contiguous.
    is_contiguous = is_non_overlapping_and_dense = staticmethod(lambda *_: SymbolNode(True))
    is_channels_last_contiguous_2d = is_channels_last_contiguous_3d = staticmethod(lambda *_: SymbolNode(False))
    is_channels_last_strides_2d = is_channels_last_strides_3d = staticmethod(lambda *_: SymbolNode(False))


def unwrapped(value: Any) -> Any:
    """The number or the Size behind one that torch has wrapped. Anything else passes."""
    node = getattr(value, "node", None)
    return node.value if isinstance(node, SymbolNode) else value
