"""Memory to measure on, and the floor of an operator: a plain copy of as many bytes."""

import torch

from atb_py.bench.timing import Trial, repeating
from atb_py.kernels.devices import backend_for


def filled(size: int) -> torch.Tensor:
    """In huge pages, as our own large tensors are."""
    return backend_for(torch.device("cpu")).empty((max(size // 4, 1),), torch.float32).fill_(1)


def copying(traffic: int) -> Trial:
    """The time of a plain copy that reads and writes this many bytes in all, between buffers that exist."""
    source, target = filled(traffic // 2), filled(traffic // 2)
    return repeating(lambda: target.copy_(source))
