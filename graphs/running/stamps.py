"""Notices when weights that were packed have been replaced or changed."""

from collections import defaultdict
from collections.abc import Container, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from atb_py.graphs.ir.signature import extent_of, is_in_memory
from atb_py.kernels.cpu import _native
from atb_py.kernels.devices import backend_for

_version = attrgetter("_version")


class Stamp:
    """Of some tensors, which it does not keep alive.

    Torch counts writes in place, but not those through `.data`, by a fused optimizer, or to an inference tensor. So a
    few of each tensor's values are read too, which shows any change that touches most of them.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._readable = list(map(is_in_memory, tensors))
        self._counted = [readable and not x.is_inference() for x, readable in zip(tensors, self._readable, strict=True)]
        self._places = self._read_places(tensors)
        ranges = defaultdict[torch.device, list[tuple[Tensor, int]]](list)
        for tensor in compress(tensors, self._readable):
            ranges[tensor.device].append((tensor, extent_of(tensor)))
        self._samplers = [backend_for(device).sampler(found) for device, found in ranges.items()]
        self._values = [sample() for sample in self._samplers]

    def _read_places(self, tensors: Sequence[Tensor]) -> list[int]:
        pointers = map(Tensor.data_ptr, compress(tensors, self._readable))
        return [*pointers, *map(Tensor.numel, tensors), *map(_version, compress(tensors, self._counted))]

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """For the same tensor objects. Their values are read only if they still lie where they did."""
        return self._read_places(tensors) == self._places and [sample() for sample in self._samplers] == self._values


class ModuleStamp:
    """Of a module's tensors, layers, hooks and attributes. It leaves out the values in storages that a graph writes."""

    def __init__(self, module: torch.nn.Module, written: Container[torch.UntypedStorage] = ()) -> None:
        self._dicts = [found for layer in module.modules() for found in _dicts_of(layer)]
        self._kept = [value for found in self._dicts for value in found.values()]  # so that no id is used again
        self._identities = _native.identities(self._dicts)
        tensors = [value for value in self._kept if isinstance(value, Tensor) and is_in_memory(value)]
        self._tensors = [tensor for tensor in tensors if tensor.untyped_storage() not in written]
        self._weights = Stamp(self._tensors)

    def holds(self) -> bool:
        return _native.identities(self._dicts) == self._identities and self._weights.holds(self._tensors)


def _dicts_of(layer: torch.nn.Module) -> list[Any]:
    """Most of a module's dicts are for hooks that a forward pass never calls, and are empty."""
    used = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
    own = vars(layer)
    return [own, *(value for name, value in own.items() if isinstance(value, dict) and (value or name in used))]
