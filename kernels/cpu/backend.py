"""The backend of the CPU."""

import os
from collections.abc import Callable

import torch

from atb_py.kernels.cpu import isa, memory
from atb_py.kernels.cpu.executable import CpuExecutable
from atb_py.kernels.schedule import Schedule
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import Shape
from atb_py.tiling.base.struct import Tiling

_SC_LEVEL2_CACHE_SIZE = 191  # glibc's; Python has no name for it
_USUAL_L2 = 512 << 10


class CpuBackend:
    device = torch.device("cpu")
    packs_weights = True
    vendor = None

    def __init__(self) -> None:
        name = isa.chosen()
        self.description = f"cpu ({name})"
        self._kernels = isa.load_kernels(name)
        self._l2 = max(os.sysconf(_SC_LEVEL2_CACHE_SIZE), 0) or _USUAL_L2

    def platform(self) -> Platform:
        return Platform("cpu", torch.get_num_threads(), self._l2)

    def has_kernel(self, name: str) -> bool:
        return name in self._kernels

    def supports(self, tiling: Tiling) -> bool:
        return self.has_kernel(tiling.kernel)

    def capture(self, schedule: Schedule, run: Callable[[], object]) -> Callable[[], object]:
        return run

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return memory.empty(shape, dtype)

    def prepare(self, schedule: Schedule) -> CpuExecutable:
        return CpuExecutable(schedule, self._kernels)
