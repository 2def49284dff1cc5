"""Symbolic sizes, so that one compiled program serves every token count.

A Size acts as an int, and knows its value in the call being compiled. Whenever code draws a conclusion from
that value, by comparing it or by converting it, the conclusion is kept as a guard. The program serves a later
call only if all of its guards still hold. So ops and users' functions are written for plain ints.
"""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from atb_py.graphs.ir.symbol_node import SymbolNode, larger, smaller, unwrapped
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Tiling, changed

# A polynomial: pairs of a product of symbols and its coefficient.
_Terms = tuple[tuple[tuple[int, ...], int], ...]
_Relation = Callable[[int, int], bool]


class _Quotient(int):
    """A symbol for a division that is not exact. Its number is negative, and its value follows from the others'."""

    dividend: "Size"
    divisor: int


class Symbols:
    """The symbols of one program. Each stands for a value of at least 1."""

    def __init__(self) -> None:
        self.values: list[int] = []
        self._guards: dict[tuple[_Terms, _Relation, bool], None] = {}  # an ordered set
        self._quotients: dict[tuple[_Terms, int], int] = {}
        self._closed = False
        self.tracing = True  # users' code is running, not the planner's

    def new(self, value: int) -> int:
        self.values.append(value)
        return cast(int, Size(self, (((len(self.values) - 1,), 1),)))

    def quotient(self, dividend: "Size", divisor: int) -> int:
        """As for the windows of a convolution. The planner's own divisions stay plain ints, and tie the program."""
        key = (dividend.terms, divisor)
        if key not in self._quotients and self.tracing:
            symbol = _Quotient(-1 - len(self._quotients))
            symbol.dividend, symbol.divisor = dividend, divisor
            self._quotients[key] = cast(int, Size(self, (((symbol,), 1),)))
        return self._quotients[key] if key in self._quotients else int(dividend) // divisor

    def decide(self, terms: _Terms, relation: _Relation) -> bool:
        """Whether relation(terms, 0) holds now, and so must in every call that the program serves."""
        outcome = relation(_evaluate(terms, self.values), 0)
        if not self._closed and any(product for product, _ in terms):
            self._guards[terms, relation, outcome] = None
        return outcome

    @property
    def guard_count(self) -> int:
        return len(self._guards)

    def keep_guards(self, count: int) -> None:
        """Drops the later ones, for when nothing came of those conclusions."""
        while len(self._guards) > count:
            self._guards.popitem()

    def close(self) -> None:
        self._closed = True

    def admit(self, values: Sequence[int]) -> bool:
        holds = (relation(_evaluate(terms, values), 0) == outcome for terms, relation, outcome in self._guards)
        return all(value >= 1 for value in values) and all(holds)


def _evaluate(terms: _Terms, values: Sequence[int]) -> int:
    """In plain loops, as every new plan comes here for each of its sizes."""
    total = 0
    for product, term in terms:
        for i in product:
            term *= values[i] if i >= 0 else _divide(i, values)
        total += term
    return total


def _divide(symbol: Any, values: Sequence[int]) -> int:
    return int(_evaluate(symbol.dividend.terms, values) // symbol.divisor)


def _name(symbol: int) -> str:
    return f"(({symbol.dividend}) // {symbol.divisor})" if isinstance(symbol, _Quotient) else f"s{symbol}"


def _terms(value: "Size | int") -> _Terms:
    return value.terms if isinstance(value, Size) else (((), value),)


def _leading(value: "Size | int") -> tuple[tuple[int, ...], int]:
    return max(_terms(value), key=lambda term: (len(term[0]), term[0]))


def _pinning(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    """An operator that has no symbolic form, and so ties the program to the present value."""

    def method(self: "Size", *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented  # the tensor's own method takes a symbol
        return function(*others, int(self)) if reflected else function(int(self), *others)

    return method


def _comparing(relation: _Relation, sign: int = 1, negated: bool = False) -> Callable[..., Any]:
    def method(self: "Size", other: Any) -> Any:
        if isinstance(other, float):
            return relation(sign * int(self), sign * other) != negated  # type: ignore[arg-type]
        if not isinstance(other := unwrapped(other), int | Size):
            return NotImplemented
        return self.symbols.decide(_terms((self - other) * sign), relation) != negated

    return method


# For mypy, SymInt's methods are stubs that no subclass could match.
_Base: Any = torch.SymInt


class Size(_Base):  # type: ignore[misc]
    """To torch it is a SymInt, which torch's functions take without asking for its value."""

    def __init__(self, symbols: Symbols, terms: _Terms) -> None:
        self.symbols, self.terms = symbols, terms

    @property
    def node(self) -> SymbolNode:
        return SymbolNode(self)

    @property
    def hint(self) -> Any:
        """See `view.hint`. What the user's code does must be right at every size, so while it runs there is none."""
        return self if self.symbols.tracing else _evaluate(self.terms, self.symbols.values)

    def _collect(self, terms: Sequence[tuple[tuple[int, ...], int]]) -> Any:
        sums: dict[tuple[int, ...], int] = {}
        for product, factor in terms:
            sums[product] = sums.get(product, 0) + factor
        kept = tuple(sorted(term for term in sums.items() if term[1]))
        return Size(self.symbols, kept) if any(product for product, _ in kept) else sums.get((), 0)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other := unwrapped(other), int | Size):
            return _pinning(operator.add)(self, other)
        return self._collect(self.terms + _terms(other))

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other := unwrapped(other), int | Size):
            return _pinning(operator.mul)(self, other)
        return self._collect([(tuple(sorted(p + q)), a * b) for p, a in self.terms for q, b in _terms(other)])

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def _quotient(self, divisor: Any) -> Any:
        """The exact symbolic quotient, or None. It is a long division."""
        if not isinstance(divisor, int | Size):
            return None
        (symbols, factor), left, quotient = _leading(divisor), self, 0
        while isinstance(left, Size) or left:
            product, coefficient = _leading(left)
            if coefficient % factor or Counter(symbols) - Counter(product):
                return None
            term = self._collect([(tuple((Counter(product) - Counter(symbols)).elements()), coefficient // factor)])
            left, quotient = left - term * divisor, quotient + term
        return quotient

    def __floordiv__(self, other: Any) -> Any:
        if (quotient := self._quotient(other := unwrapped(other))) is not None:
            return quotient
        return self.symbols.quotient(self, other) if type(other) is int else _pinning(operator.floordiv)(self, other)

    def __mod__(self, other: Any) -> Any:
        if not isinstance(other := unwrapped(other), int | Size):
            return _pinning(operator.mod)(self, other)
        return self - self // other * other

    def __index__(self) -> int:
        value = _evaluate(self.terms, self.symbols.values)
        self.symbols.decide((self - value).terms, operator.eq)
        return value

    def __bool__(self) -> bool:
        return not self.symbols.decide(self.terms, operator.eq)

    def __hash__(self) -> int:
        # To users a size must equal its int even in a set, and a lookup that misses compares nothing.
        return hash(int(self)) if self.symbols.tracing else hash(self.terms)

    def __repr__(self) -> str:
        return " + ".join("*".join([str(factor), *map(_name, product)]) for product, factor in self.terms)

    __int__ = __index__
    __float__, __abs__, __round__ = _pinning(float), _pinning(abs), _pinning(round)
    __sym_max__, __sym_min__, __sym_float__ = larger, smaller, __float__
    __radd__, __rmul__ = __add__, __mul__
    __eq__, __ne__ = _comparing(operator.eq), _comparing(operator.eq, negated=True)
    __lt__, __ge__ = _comparing(operator.lt), _comparing(operator.lt, negated=True)
    __gt__, __le__ = _comparing(operator.lt, -1), _comparing(operator.lt, -1, negated=True)
    __truediv__, __rtruediv__ = _pinning(operator.truediv), _pinning(operator.truediv, reflected=True)
    __pow__, __rpow__ = _pinning(operator.pow), _pinning(operator.pow, reflected=True)
    __rfloordiv__, __rmod__ = (_pinning(operator.floordiv, reflected=True), _pinning(operator.mod, reflected=True))


def evaluate(size: int, values: Sequence[int] | None = None) -> int:
    """A size under these values of the symbols, or under those it was compiled with. Adds no guard."""
    if isinstance(size, int):
        return size
    return _evaluate(size.terms, size.symbols.values if values is None else values)


def evaluate_spec(spec: TensorSpec, values: Sequence[int] | None = None) -> TensorSpec:
    sizes = [size if type(size) is int else evaluate(size, values) for size in spec.shape + spec.strides]
    return TensorSpec(sizes[: spec.rank], spec.dtype, sizes[spec.rank :])


def are_same(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes are equal in every call. Unlike `==`, it adds no guard."""
    return list(map(_terms, first)) == list(map(_terms, second))


def is_static(spec: TensorSpec) -> bool:
    return all(isinstance(size, int) for size in spec.shape)


_MAPPED = (TensorSpec, tuple, Size)


def map_fields(tiling: Tiling, on_tensor: Callable[[Any], TensorSpec], values: Sequence[int] | None = None) -> Tiling:
    """A tiling with each tensor replaced and, given the symbols' values, each symbolic size evaluated."""

    def mapped(value: Any) -> Any:
        if isinstance(value, TensorSpec):
            return on_tensor(value)
        if isinstance(value, tuple):
            return tuple(map(mapped, value))
        return _evaluate(value.terms, values) if isinstance(value, Size) and values is not None else value

    fields = vars(tiling).items()
    return changed(tiling, **{name: mapped(value) for name, value in fields if isinstance(value, _MAPPED)})
