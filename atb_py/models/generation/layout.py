"""What a model's layers keep, as bytes: how much a sequence needs, and where it lies in one buffer."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atb_py.models.families.step import LayerSpec
from atb_py.models.generation.chain import BLOCK_SIZE, DRAFT_TOKENS, STEP_SEQUENCES, STEP_TOKENS, blocks_for
from atb_py.tiling.base.platform import round_up

_ALIGNMENT = 256
_MAX_ROWS = 3 * STEP_SEQUENCES  # a sequence's own, and two copies
_BLOCKS, _WINDOW_BLOCKS, _ROWS = range(3)


class Units(NamedTuple):
    """A number for each kind of memory. A block or a row serves all the layers of its kind."""

    blocks: int
    window_blocks: int
    rows: int


class _Part(NamedTuple):
    """What one unit holds of one of a layer's tensors."""

    kind: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Layout:
    """Each argument costs every step some checks, so the layers' tensors that are alike are slices of one stack."""

    def __init__(self, specs: Sequence[LayerSpec], context: int, *, by_layers: bool = False) -> None:
        """`by_layers` keeps a layer's blocks together, as a vendor's attention needs, and not a block's layers."""
        self._context, self._by_layers = context, by_layers
        window = max(spec.window or 0 for spec in specs)
        self.window = window if window < context else 0  # the widest serves all
        # A window and a step with drafts, wherever in a block they begin.
        self.span = blocks_for(self.window + DRAFT_TOKENS - 1) + 1
        self._stacks = Counter[_Part]()
        self.places = [[self._place(part) for part in self._parts(spec)] for spec in specs]
        sizes = [(part.kind, part.nbytes * count) for part, count in self._stacks.items()]
        self.unit_bytes = Units(*(sum(size for kind, size in sizes if kind == wanted) for wanted in range(3)))
        self.padding = _ALIGNMENT * (len(self._stacks) - 1)

    def _parts(self, spec: LayerSpec) -> Iterator[_Part]:
        kind = _WINDOW_BLOCKS if spec.window and self.window else _BLOCKS
        yield from (_Part(kind, (heads, BLOCK_SIZE, width), spec.dtype) for heads, width in spec.paged)
        yield from (_Part(_ROWS, tuple(shape), torch.float32) for shape in spec.states)

    def _place(self, part: _Part) -> tuple[int, int]:
        self._stacks[part] += 1
        return list(self._stacks).index(part), self._stacks[part] - 1

    def needs(self, tokens: int) -> Units:
        """The least with which one sequence can reach this length."""
        counts = blocks_for(tokens), min(blocks_for(tokens), self.span), 1
        return Units(*(count if size else 0 for count, size in zip(counts, self.unit_bytes, strict=True)))

    def bytes_for(self, tokens: int) -> int:
        return self.size_of(self.needs(tokens))

    def size_of(self, units: Units) -> int:
        return sum(map(mul, units, self.unit_bytes))

    def longest(self, size: int) -> int:
        """The length of the longest sequence that fits."""
        return bisect_right(range(1, self._context + 1), size, key=self.bytes_for)

    def divide(self, size: int, tokens: int) -> Units:
        """For many sequences of a length that fits. Before that comes room for whole steps, and for one to double."""
        block, window_block, _ = self.unit_bytes
        extra = min(blocks_for(STEP_TOKENS), (size - self.bytes_for(tokens)) // window_block) if window_block else 0
        shared = size - extra * window_block
        needs = self.needs(min(2 * tokens, self.longest(shared)))
        _, window_blocks, rows = (count * shared // self.size_of(needs) for count in needs)
        units = Units(0, window_blocks + extra, min(rows, _MAX_ROWS))
        rest = size - self.size_of(units)
        if block:
            return units._replace(blocks=rest // block)
        return units._replace(window_blocks=units.window_blocks + rest // window_block) if window_block else units

    def carve(self, buffer: Tensor, units: Units) -> tuple[Any, list[Tensor]]:
        """A step's `kv`, and the stacks of states within it, as [tensors, rows, ...]."""
        stacks, states, start = [], [], 0
        for part, count in self._stacks.items():
            size = units[part.kind] * count * part.nbytes
            values = buffer[start : start + size].view(part.dtype)
            start = round_up(start + size, _ALIGNMENT)
            if part.kind == _ROWS:
                states.append(stack := values.view(count, -1, *part.shape))
            elif self._by_layers:
                stack = values.view(count, -1, *part.shape).transpose(2, 3)
            else:  # on CPU, blocks that no sequence has used take no memory. A head's keys lie together
                stack = values.view(-1, count, *part.shape).permute(1, 0, 3, 2, 4)
            stacks.append(stack)
        return self._by_layer(stacks), states

    def carve_pages(self, pages: Tensor, block_size: int) -> Any:
        """A `kv` without states, in another's blocks: [blocks, at least the values of so many tokens in all layers]."""
        stacks, start = [], 0
        for part, count in self._stacks.items():
            shape = (part.shape[0], block_size, part.shape[2])
            size, blocks = count * math.prod(shape), len(pages)
            if self._by_layers:  # their owner must then neither copy nor clear a block
                stack = pages.view(-1).narrow(0, start * blocks, size * blocks).view(count, blocks, *shape)
            else:
                stack = pages.narrow(1, start, size).unflatten(1, (count, *shape)).transpose(0, 1)
            stacks.append(stack.transpose(2, 3))
            start += size
        return self._by_layer(stacks)

    def _by_layer(self, stacks: list[Tensor]) -> Any:
        if len(stacks) == 1 and len(set(map(len, self.places))) == 1:
            return stacks[0].unflatten(0, (len(self.places), -1))
        return Stacks(stacks, self)

    def zeros(self, tokens: int, device: torch.device) -> list[list[Tensor]]:
        """A `kv` of its own for one sequence that leaves no block behind."""
        units = Units(blocks_for(tokens), blocks_for(tokens), 1)
        buffer = torch.zeros(self.size_of(units) + self.padding, dtype=torch.uint8, device=device)
        return [list(layer) for layer in self.carve(buffer, units)[0]]


@dataclass
class Stacks:
    """Gives each layer's tensors by its index. They are cut out once, when a step is traced."""

    tensors: list[Tensor]
    layout: Layout

    def __len__(self) -> int:
        return len(self.layout.places)

    def __getitem__(self, layer: int) -> list[Tensor]:
        return [self.tensors[stack][index] for stack, index in self.layout.places[layer]]
