"""New tensors on the CPU, and the arenas that each thread's plans work in."""

import threading
from functools import lru_cache

import torch

from atb_py.kernels.cpu import _native
from atb_py.kernels.schedule import ALIGNMENT
from atb_py.tiling.base.spec import Shape, dense_strides

_HUGE_PAGE = 2 << 20
# What torch's own compiled code allocates with. It skips the dispatcher, which takes most of `torch.empty`'s time.
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


@lru_cache(maxsize=1024)
def _strides(shape: Shape) -> Shape:
    return dense_strides([max(size, 1) for size in shape])


def empty(shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    tensor: torch.Tensor = _empty_strided(shape, _strides(shape), dtype)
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
