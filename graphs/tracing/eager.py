"""Notices the real tensors that torch reads while a function is traced.

`weight + 1` involves no traced tensor, so torch computes it there and then, and the graph sees only the result.
That is right only for as long as `weight` does not change.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from atb_py.graphs.ir.constants import Versions, version_of

# Reads that give no tensor. Our own kernels read through data_ptr.
_READS = frozenset(
    {"item", "tolist", "numpy", "data_ptr", "__array__", "__bool__", "__int__", "__float__", "__index__"}
)
# These look only at the shape or the dtype of their other arguments.
_READ_FIRST_ONLY = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})


class EagerReads(TorchFunctionMode):
    def __init__(self) -> None:
        self.versions = Versions()
        self._paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For code that will run again on every call."""
        paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = paused

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        if self._paused or name.startswith("new_") or name.endswith("_like"):
            return result
        made = {tensor.untyped_storage() for tensor in _tensors([result])}
        if made or name in _READS:
            for tensor in _tensors(args[:1] if name in _READ_FIRST_ONLY else [*args, *(kwargs or {}).values()]):
                if tensor.untyped_storage() not in made:  # a view reads nothing yet
                    self.versions[tensor.untyped_storage()] = version_of(tensor)
        return result


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, tuple | list):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            yield value
