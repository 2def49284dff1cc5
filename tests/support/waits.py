"""Counts the calls that would wait for a device."""

from collections import Counter

import torch
from torch.overrides import TorchFunctionMode

# What reads a value, or gives a result whose shape depends on values.
_READS = (
    "tolist item cpu numpy __array__ __bool__ __int__ __float__ __index__ equal allclose "
    "nonzero argwhere unique unique_consecutive masked_select bincount repeat_interleave"
)


class Waits(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        masks = name == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
        self.seen.update([name] * (masks or name in _READS.split()))
        return function(*args, **kwargs or {})
