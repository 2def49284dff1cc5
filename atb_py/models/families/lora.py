"""LoRA within a step: the adapters lie in the rows of one tensor, and each token names its row.

That tensor is an input of the graph, so that adapters come and go without a new program, and are never quantized.
Row 0 holds zeros, as do the places that an adapter leaves unused. Adding them changes no bit of a result.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from atb_py.graphs.tracing.traced import record
from atb_py.models.checkpoints.adapters import Adapter
from atb_py.ops.linear.adapter_linear import AdapterLinear

# Projections that read the same input, whose A matrices are therefore joined.
_SIBLINGS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
_KEPT = 8  # adapters stay in the tensor, up to this many, so that turns between them copy nothing


class Size(NamedTuple):
    inputs: int
    rank: int
    outputs: int


class Layout:
    """Where the matrices lie within a row. A program serves all adapters that fit one layout."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self.sizes: dict[str, Size] = {}
        for adapter in adapters:
            for name, (a, b) in adapter.matrices.items():
                size = Size(a.shape[1], len(a), len(b))
                self.sizes[name] = max(size, self.sizes.get(name, size))
        self._key = repr(sorted(self.sizes.items()))  # a string keeps its hash, which every step asks for

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._key == other._key

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name in sorted(self.sizes):
            groups.setdefault(_group_of(name), []).append(name)
        return groups

    @cached_property
    def _places(self) -> Mapping[tuple[str, str], tuple[int, int, int]]:
        """The start and the shape of each group's joined A, and of each projection's B. Both are transposed."""
        shapes = {("B", name): (size.rank, size.outputs) for name, size in sorted(self.sizes.items())}
        for group, names in self.groups.items():
            shapes["A", group] = (self.sizes[names[0]].inputs, sum(self.sizes[name].rank for name in names))
        places, start = {}, 0
        for key in sorted(shapes, key=lambda key: (_group_of(key[1]), key)):  # what is read together lies together
            places[key] = (start, *shapes[key])
            start += shapes[key][0] * shapes[key][1]
        return places

    @property
    def width(self) -> int:
        return sum(size.rank * (size.inputs + size.outputs) for size in self.sizes.values())

    def matrix(self, weights: Tensor, letter: str, name: str) -> Tensor:
        start, depth, columns = self._places[letter, name]
        return cast(Tensor, weights[:, start : start + depth * columns].unflatten(1, (depth, columns)))

    def columns(self, name: str) -> slice:
        """Those of its group's joined A that are a projection's own."""
        names = self.groups[_group_of(name)]
        start = sum(self.sizes[other].rank for other in names[: names.index(name)])
        return slice(start, start + self.sizes[name].rank)


def _group_of(name: str) -> str:
    block, _, projection = name.rpartition(".")
    return f"{block}.{_SIBLINGS.get(projection, projection)}"


class LoraBatch(NamedTuple):
    layout: Layout
    weights: Tensor  # [adapters + 1, the layout's width]
    rows: Tensor  # [T]

    def add(self, x: Tensor, names: Sequence[str], projected: Sequence[Tensor]) -> list[Tensor]:
        """Sibling projections of x, each with its change added."""
        if _group_of(names[0]) not in self.layout.groups:
            return list(projected)
        low = self._product(x, "A", _group_of(names[0]))
        return [
            self._product(low[:, self.layout.columns(name)], "B", name, y) if name in self.layout.sizes else y
            for name, y in zip(names, projected, strict=True)
        ]

    def change(self, x: Tensor, name: str) -> Tensor:
        """Of a projection that has no siblings."""
        return self._product(self._product(x, "A", name), "B", name)

    def _product(self, x: Tensor, letter: str, name: str, residual: Any = None) -> Tensor:
        weight = self.layout.matrix(self.weights, letter, name)
        return cast(Tensor, record(AdapterLinear(), x, weight, self.rows, residual)[0])


class LoraStack:
    """The adapters that were used last, laid out on a device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: tuple[dict[Adapter | None, int], Layout, Tensor] | None = None

    def batch(self, adapters: Sequence[Adapter | None], counts: Sequence[int]) -> LoraBatch | None:
        """For sequences that have these adapters, and so many tokens in the step. None if the plain model serves."""
        needed = [adapter for adapter in dict.fromkeys(adapters) if adapter]
        if not needed:
            return None
        if not self._held or any(adapter not in self._held[0] for adapter in needed):
            earlier = [adapter for adapter in self._held[0] if adapter] if self._held else []
            self._held = self._stack([*dict.fromkeys(needed + earlier)][: max(_KEPT, len(needed))])
        numbers, layout, weights = self._held
        rows = [row for adapter, count in zip(adapters, counts, strict=True) for row in [numbers[adapter]] * count]
        return LoraBatch(layout, weights, torch.tensor(rows, dtype=torch.int32, device=self._device))

    def _stack(self, adapters: Sequence[Adapter]) -> tuple[dict[Adapter | None, int], Layout, Tensor]:
        layout, (sample, _) = Layout(adapters), next(iter(adapters[0].matrices.values()))
        weights = sample.new_zeros(len(adapters) + 1, layout.width)
        for row, adapter in enumerate(adapters, 1):
            for name, (a, b) in adapter.matrices.items():
                layout.matrix(weights, "A", _group_of(name))[row, :, layout.columns(name)][:, : len(a)] = a.T
                layout.matrix(weights, "B", name)[row, : len(a)] = b.T
        return {adapter: row for row, adapter in enumerate([None, *adapters])}, layout, weights.to(self._device)
