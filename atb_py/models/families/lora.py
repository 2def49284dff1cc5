"""LoRA within a step: the adapters lie in one tensor, and each token names its own by a number.

That tensor is an input of the graph, so that adapters come and go without a new program, and are never quantized.
Number 0 has zeros, as do the places that an adapter leaves unused. Adding them changes no bit of a result.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from atb_py.graphs.ir.signature import spec_of
from atb_py.graphs.tracing.traced import record
from atb_py.ops.linear.adapter_linear import AdapterLinear, as_panels, panels_shape
from atb_py.tiling.base.spec import Shape
from atb_py.tiling.formats import Format

# Projections that read the same input, whose A matrices are therefore joined.
_SIBLINGS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
_KEPT = 8  # adapters stay in the tensor, up to this many, so that turns between them copy nothing

_Key = tuple[str, str]  # "A" and a group, or "B" and a projection


@dataclass(frozen=True, eq=False)
class Adapter:
    """For each projection that it changes, A [rank, inputs] and B [outputs, rank]. B includes the scale."""

    matrices: Mapping[str, tuple[Tensor, Tensor]]
    identity: bytes  # equal for adapters that compute the same


class Size(NamedTuple):
    inputs: int
    rank: int
    outputs: int


class Layout:
    """Where the matrices lie in the tensor. A program serves all adapters that fit one layout."""

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        sample, _ = next(iter(adapters[0].matrices.values()))
        self.dtype, self.step = sample.dtype, Format.holding(spec_of(sample).dtype).step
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
    def shapes(self) -> Mapping[_Key, tuple[int, int]]:
        """The columns and the depth of each group's joined A, and of each projection's B, as they are read."""
        shapes = {}
        for group, names in self.groups.items():
            shapes["A", group] = (sum(self.sizes[name].rank for name in names), self.sizes[names[0]].inputs)
            shapes |= {("B", name): (self.sizes[name].outputs, self.sizes[name].rank) for name in names}
        return shapes

    @cached_property
    def _places(self) -> Mapping[_Key, tuple[int, Shape]]:
        """With one adapter, where each matrix's panels start, and their shape."""
        panels = [panels_shape(*shape, self.step) for shape in self.shapes.values()]
        starts = accumulate(map(math.prod, panels), initial=0)
        return dict(zip(self.shapes, zip(starts, panels, strict=False), strict=True))

    @property
    def width(self) -> int:
        return sum(math.prod(shape) for _, shape in self._places.values())

    def panels(self, weights: Tensor, key: _Key) -> Tensor:
        """A view of one matrix of every adapter. The kernel wants those end to end, and so no row is one adapter's."""
        (start, shape), adapters = self._places[key], weights.shape[0]
        return weights.view(-1).narrow(0, start * adapters, math.prod(shape) * adapters).view(adapters, *shape)

    def matrices(self, adapter: Adapter) -> dict[_Key, Tensor]:
        """An adapter's, with zeros up to the layout's ranks."""
        matrices = {key: torch.zeros(shape, dtype=self.dtype, device="cpu") for key, shape in self.shapes.items()}
        for name, (a, b) in adapter.matrices.items():
            matrices["A", _group_of(name)][self.columns(name)][: len(a)] = a
            matrices["B", name][:, : len(a)] = b
        return matrices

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
        weight, (columns, _) = self.layout.panels(self.weights, (letter, name)), self.layout.shapes[letter, name]
        return cast(Tensor, record(AdapterLinear(columns), x, weight, self.rows, residual)[0])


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
        layout = Layout(adapters)
        weights = torch.zeros(len(adapters) + 1, layout.width, dtype=layout.dtype, device="cpu")
        for row, adapter in enumerate(adapters, 1):
            for key, matrix in layout.matrices(adapter).items():
                layout.panels(weights, key)[row] = as_panels(matrix, layout.step)
        return {adapter: row for row, adapter in enumerate([None, *adapters])}, layout, weights.to(self._device)
