"""Learns from a function's calls which of their sizes and strides vary, and puts symbols in their places."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Self

from atb_py.graphs.ir.signature import Specs
from atb_py.graphs.ir.sizes import Symbols
from atb_py.graphs.planning.function import Function
from atb_py.tiling.base.spec import TensorSpec, dense_strides


class History(NamedTuple):
    """What is known of each number of the specs, from the calls compiled so far."""

    last: Sequence[int]
    varies: Sequence[bool]
    peers: Sequence[Hashable]  # equal for numbers that have always been equal

    @classmethod
    def declared(cls, function: Function, specs: Specs) -> Self:
        names = [
            function.varying.get(name, {}).get(axis)
            for name, spec in zip(function.input_names, specs, strict=True)
            for axis in range(len(flatten([spec])))
        ]
        return cls(flatten(specs), [name is not None for name in names], names)

    def after(self, specs: Specs) -> "History":
        numbers, ids = flatten(specs), dict[Hashable, int]()
        varies = [varied or n != last for varied, n, last in zip(self.varies, numbers, self.last, strict=True)]
        peers = [ids.setdefault(pair, len(ids)) for pair in zip(self.peers, numbers, strict=True)]
        return History(numbers, varies, peers)

    def groups(self) -> list[Hashable]:
        """Which numbers share a symbol, with None for those that get none. Zero never gets one."""
        return [peer if varies and n else None for n, varies, peer in zip(*self, strict=True)]


class SymbolicSpecs:
    """A call's specs with one symbol for each group of numbers, and so the pattern of the calls that they serve."""

    def __init__(self, specs: Specs, groups: Sequence[Hashable]) -> None:
        self.symbols, self._groups, self._numbers = Symbols(), groups, flatten(specs)
        self._first_places: dict[Hashable, int] = {}
        for place, group in enumerate(groups):
            if group is not None:
                self._first_places.setdefault(group, place)
        sizes = {group: self.symbols.new(self._numbers[place]) for group, place in self._first_places.items()}
        self.specs = _unflatten(specs, map(sizes.get, groups, self._numbers))

    def values_for(self, numbers: Sequence[int]) -> list[int] | None:
        """The symbols' values in a call with these flattened specs. None if it breaks the pattern or a guard."""
        for number, first, group in zip(numbers, self._numbers, self._groups, strict=True):
            if number != (first if group is None else numbers[self._first_places[group]]):
                return None
        values = [numbers[place] for place in self._first_places.values()]
        return values if self.symbols.admit(values) else None


def is_dense(spec: TensorSpec) -> bool:
    return spec.strides == dense_strides(spec.shape)


def flatten(specs: Specs) -> list[int]:
    """The sizes of each spec, and its strides unless it is contiguous."""
    return [n for spec in specs if spec for n in (spec.shape if is_dense(spec) else spec.shape + spec.strides)]


def _unflatten(specs: Specs, numbers: Iterator[int]) -> Specs:
    def take(spec: TensorSpec) -> TensorSpec:
        shape = [next(numbers) for _ in spec.shape]
        return TensorSpec(shape, spec.dtype, None if is_dense(spec) else [next(numbers) for _ in spec.shape])

    return [spec and take(spec) for spec in specs]
