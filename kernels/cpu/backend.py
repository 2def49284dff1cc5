"""The Backend of the CPU."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from atb_py.errors import AtbError
from atb_py.kernels.backend import Backend
from atb_py.kernels.coded import Coding
from atb_py.kernels.cpu import _native, isa, limits, memory
from atb_py.kernels.cpu.coded_packing import coded_packing
from atb_py.kernels.cpu.executable import CpuExecutable
from atb_py.kernels.cpu.packing import packing_as
from atb_py.kernels.cpu.self_check import first_difference
from atb_py.kernels.lowering import Lowering
from atb_py.kernels.packing import Packing, Wishes
from atb_py.kernels.schedule import Schedule
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import DType, Shape, TensorSpec
from atb_py.tiling.base.struct import Tiling
from atb_py.tiling.processors import ON_BFLOAT16

_SC_LEVEL2_CACHE_SIZE = 191  # glibc's; Python has no name for it
_USUAL_L2 = 512 << 10


class CpuBackend(Backend):
    device = torch.device("cpu")
    own_products = True
    knows_every_mode = True
    replays = False
    counts_free_memory = False
    collectives = "gloo"
    reduces_in_order = True

    def __init__(self) -> None:
        self._l2 = max(os.sysconf(_SC_LEVEL2_CACHE_SIZE), 0) or _USUAL_L2
        for self.processor in isa.candidates():
            self._kernels = isa.load_kernels(self.processor.library)
            if not (product := first_difference(self, self.processor)):
                break
            message = f"atb-py: the {self.processor.name} kernels get {product} wrong here, and are not used"
            warnings.warn(f"{message}; please report this", stacklevel=2)
        else:
            raise AtbError("no kernels that were tried give right results on this CPU")

    @property
    def description(self) -> str:
        return f"cpu ({self.processor.name})"

    def platform(self) -> Platform:
        return Platform("cpu", torch.get_num_threads(), self._l2, processor=self.processor)

    def has_kernel(self, name: str) -> bool:
        return name in self._kernels

    def supports(self, tiling: Tiling) -> bool:
        return self.has_kernel(tiling.kernel)

    def expand(self, tiling: Tiling, emit: Lowering) -> bool:
        return False

    def packing(self, weight: TensorSpec, x: DType, wishes: Wishes, *, gated: bool) -> Packing:
        format = self.processor.weight_format(weight.dtype, **wishes._asdict())
        rounds = wishes.fast and self.processor.multiplier(x, format, fast=True).dot in ON_BFLOAT16
        return packing_as(self, weight, format, 1 + gated)._replace(rounds=rounds)

    def coded_packing(self, weight: TensorSpec, coding: Coding, x: DType, *, gated: bool) -> Packing | None:
        return coded_packing(self, weight, coding, 1 + gated)

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def tile(self, tiling: Tiling, platform: Platform) -> Tiling:
        return tiling.tile(platform)

    def sampler(self, ranges: Sequence[tuple[torch.Tensor, int]]) -> Callable[[], object]:
        return _native.Samples([(tensor.data_ptr(), size) for tensor, size in ranges])

    def memory_size(self) -> int:
        return limits.memory_size()

    def claim(self, local_rank: int) -> None:
        """Ranks share the one CPU."""

    def hardware(self) -> str:
        return str(next(iter(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())), "CPU"))

    def capture(self, schedule: Schedule, run: Callable[[], object]) -> Callable[[], object]:
        return run

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return memory.empty(shape, dtype)

    def prepare(self, schedule: Schedule) -> CpuExecutable:
        return CpuExecutable(schedule, self._kernels)
