"""New tensors on the CPU, and the arenas that each thread's plans work in."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from atb_py.kernels.cpu import _native
from atb_py.kernels.schedule import ALIGNMENT

CPU = torch.device("cpu")
_HUGE_PAGE = 2 << 20


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    sizes: Sequence[Any] = shape or [()]  # torch parses loose sizes faster than a tuple
    tensor = torch.empty(*sizes, dtype=dtype, device=CPU)
    # Faulting a large tensor in by small pages can cost more than the kernel that fills it.
    if tensor.nbytes >= 2 * _HUGE_PAGE:
        _native.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class Arena:
    least_size = 0  # of those that threads allocate

    def __init__(self, memory: torch.Tensor) -> None:
        self.memory = memory[-memory.data_ptr() % ALIGNMENT :]
        self.pointer, self.size = self.memory.data_ptr(), memory.numel()

    @classmethod
    def allocate(cls, size: int) -> "Arena":
        return cls(empty((max(size, cls.least_size),), torch.uint8))


class _Thread(threading.local):
    def __init__(self) -> None:
        # A stack, because a custom op may run a plan while its own plan's arena is in use.
        self.arenas: list[Arena] = []


thread = _Thread()
