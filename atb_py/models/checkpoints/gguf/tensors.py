"""A GGUF file's tensors, on their way back to transformers' names and layouts. Codes stay codes."""

import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from atb_py.errors import AtbError, expect, naming
from atb_py.models.stored import Stored, Tensors, join

_NAME = re.compile(r"(?:blk\.(0|[1-9][0-9]{0,8})\.)?(.*)", re.DOTALL)


def _split(name: str) -> tuple[int | None, str]:
    """The layer, if any, and the name within it."""
    match = _NAME.fullmatch(name)
    assert match
    return None if match[1] is None else int(match[1]), match[2]


class FileTensors(dict[str, Stored]):
    """Under GGUF's names. Without `has_values`, as before a download, only their headers are at hand."""

    def __init__(self, tensors: Mapping[str, Stored], *, has_values: bool) -> None:
        super().__init__(tensors)
        self._has_values = has_values
        for name, stored in tensors.items():
            expect(len(stored.shape) > 1 or not stored.is_quantized, repr(name), "floats", "a quantized vector")

    def named(self, pattern: str) -> list[str]:
        """Those whose name within a layer, or outside the layers, is that."""
        return [name for name in self if re.fullmatch(pattern, _split(name)[1])]

    def take(self, name: str) -> Stored:
        if name not in self:
            raise AtbError(f"has no tensor {name}")
        return self.pop(name)

    def take_factors(self, name: str, count: int) -> list[float]:
        """A rope's. Ones stand in for values that are not at hand."""
        stored = self.take(name)
        expect(stored.shape == (count,), name, f"shape {(count,)}", stored.shape)
        factors: list[float] = stored.tensor().tolist() if self._has_values else [1.0] * count
        expect(all(factor > 0 for factor in factors), name, "factors above 0", min(factors))
        return factors

    def change(self, pattern: str, change: Callable[[Stored], Stored]) -> None:
        for name in self.named(pattern):
            with naming(repr(name)):
                self[name] = change(self[name])

    def drop_layers(self, layers: range) -> None:
        for name in [name for name in self if (_split(name)[0] or 0) in layers]:
            del self[name]

    def join_experts(self, joined: Callable[[Stored, Stored], Stored]) -> None:
        """Each layer's gates and ups, and their biases."""
        for name in self.named(r"ffn_gate_exps\.(weight|bias)"):
            other, both = name.replace("_gate_", "_up_"), name.replace("_gate_", "_gate_up_")
            gate, up = self.take(name), self.take(other)
            if up.shape != gate.shape or len(gate.shape) != 2 + name.endswith("weight") or both in self:
                raise AtbError(f"{name} and {other}: expected two stacks of one shape, and no {both}")
            self[both] = joined(gate, up)

    def renamed(self, outer: Mapping[str, str], in_layer: Mapping[str, str], layers: int) -> Tensors:
        """A row of those tables names a tensor, or a module that has a weight and perhaps a bias."""
        tensors = Tensors()
        for name, stored in self.items():
            layer, own = _split(name)
            names, prefix = (outer, "") if layer is None else (in_layer, f"model.layers.{layer}.")
            module, _, last = own.rpartition(".")
            new = names.get(own) or (module in names and last in ("weight", "bias") and f"{names[module]}.{last}")
            if not new or (layer or 0) >= layers or prefix + new in tensors:
                raise AtbError(f"has a tensor {name!r}, for which its architecture has no use")
            tensors[prefix + new] = stored
        return tensors


def in_halves(gate: Stored, up: Stored) -> Stored:
    return join([gate, up], 1)


def with_rows(stored: Stored, count: int) -> Stored:
    expect(stored.shape[0] == count, "its rows", f"{count}, as the metadata has it", stored.shape[0])
    return stored


def with_axes(stored: Stored, count: int) -> Stored:
    expect(len(stored.shape) == count, "its axes", count, list(stored.shape))
    return stored


def each_value(stored: Stored, change: Callable[[Tensor], Tensor]) -> Stored:
    """Of a vector, in fp32."""
    return Stored(with_axes(stored, 1).shape, torch.float32, lambda: change(stored.tensor().float()))


def less_one(norm: Stored) -> Stored:
    """Where a model scales by 1 + weight, the converter has added the 1. In fp32, both steps are exact."""
    return each_value(norm, lambda weight: weight - 1)


def unpermuted(stored: Stored, head_size: int) -> Stored:
    """Where llama.cpp rotates neighbours, its converter interleaves the two halves of each head."""
    whole = head_size % 2 == 0 and stored.shape[0] % head_size == 0
    expect(whole, "its rows", f"whole heads of an even size, {head_size}", stored.shape[0])
    pairs = (-1, head_size // 2, 2)
    return stored.map_rows(stored.shape, lambda rows: rows.unflatten(0, pairs).transpose(1, 2).flatten(0, 2))
