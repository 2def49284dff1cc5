"""Notices when weights that were packed have been replaced or changed."""

from collections.abc import Iterable

import torch


def stamp(tensors: Iterable[torch.Tensor]) -> list[tuple[int, int, int]]:
    """torch counts in-place changes, but not those made through `.data`, nor any to an inference tensor."""
    return [(id(t), t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]
