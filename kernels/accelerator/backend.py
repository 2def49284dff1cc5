"""The Backend of one CUDA or Ascend device."""

import importlib
import importlib.util
import warnings
from collections.abc import Callable, Sequence
from functools import cache

import torch

from atb_py.errors import expect
from atb_py.kernels.accelerator.capturing import Capturer
from atb_py.kernels.accelerator.cuda_lowerings import CUDA_LOWERINGS
from atb_py.kernels.accelerator.executable import DeviceExecutable
from atb_py.kernels.accelerator.own_products import lower_own_product, needs_own_product
from atb_py.kernels.accelerator.products import is_plain, lower_product
from atb_py.kernels.accelerator.quantizing import coded_rows, grouped_rows, int8_rows
from atb_py.kernels.accelerator.vendor import Vendor
from atb_py.kernels.backend import Backend
from atb_py.kernels.coded import Coding
from atb_py.kernels.lowering import Lowering
from atb_py.kernels.packing import Packing, Wishes
from atb_py.kernels.schedule import Schedule
from atb_py.kernels.triton import modules
from atb_py.kernels.triton.common.kernel import Kernel
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import DType, Shape, TensorSpec
from atb_py.tiling.base.struct import Tiling
from atb_py.tiling.linear.linear import LinearTiling
from atb_py.tiling.linear.product import ProductTiling

_SAMPLES = 64  # bytes of each weight


class AcceleratorBackend(Backend):
    own_products = False
    knows_every_mode = False
    replays = True
    counts_free_memory = True
    reduces_in_order = False

    def __init__(self, device: torch.device, vendor: Vendor) -> None:
        self.device = device
        self.vendor, self._platform = vendor, vendor.platform(device)
        self.collectives = vendor.collectives
        self._names = frozenset(modules()) if importlib.util.find_spec("triton") else frozenset[str]()
        self._capturer = Capturer(device, vendor, warns=bool(self._names or vendor.lowerings))
        # Ascend's compiler ignores the mask of gathered rows, and has no registers to unpack in.
        self._unpacks = ProductTiling.kernel in self._names and self._platform.kind == "cuda"
        self._lowerings = {**vendor.lowerings, **(CUDA_LOWERINGS if self._unpacks else {})}
        if not self._names:
            ops = "the ops that the vendor's library lacks" if vendor.lowerings else "ops"
            message = f"atb-py: Triton is missing, so {ops} on {device} run their slow torch references"
            warnings.warn(f"{message}; {vendor.triton_advice}", stacklevel=2)

    def platform(self) -> Platform:
        return self._platform

    def has_kernel(self, name: str) -> bool:
        return name in self._names or name in self._lowerings or name == LinearTiling.kernel

    def supports(self, tiling: Tiling) -> bool:
        return tiling.kernel in self._names and kernel_named(tiling.kernel).supports(tiling)

    def expand(self, tiling: Tiling, emit: Lowering) -> bool:
        if (lower := self._lowerings.get(tiling.kernel)) and lower(emit, tiling):
            return True
        if not isinstance(tiling, LinearTiling):
            return False
        if self._unpacks and needs_own_product(tiling):
            lower_own_product(emit, tiling)
        elif is_plain(tiling):
            lower_product(emit, tiling, self.vendor)
        else:
            return False
        return True

    def packing(self, weight: TensorSpec, x: DType, wishes: Wishes, *, gated: bool) -> Packing | None:
        if packing := self.vendor.packing(weight, x, wishes, self.device):
            return packing
        if self._unpacks and wishes.bits == 4:
            return grouped_rows(weight, 8 if wishes.least_bits > 4 else 4, self.device)
        if self._unpacks and wishes.bits:
            return int8_rows(weight, x)
        expect(wishes.bits != 4, "quantize", f"'int8' or None on {self.description}", "'int4'")
        if wishes.bits and weight.rank > 2:
            warnings.warn(f"atb-py: experts are not quantized on {self.description}", stacklevel=1)
        return int8_rows(weight, x) if wishes.bits and weight.rank == 2 else None

    def coded_packing(self, weight: TensorSpec, coding: Coding, x: DType, *, gated: bool) -> Packing | None:
        if self._unpacks:
            return coded_rows(weight, coding, self.device)
        return self.vendor.coded_packing(weight, coding, x, self.device)

    def latent_widths(self, width: int, dtype: torch.dtype) -> tuple[int, ...]:
        return self.vendor.latent_widths(width, dtype)

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return weights

    def tile(self, tiling: Tiling, platform: Platform) -> Tiling:
        return tiling.tile_accelerator(platform)

    def sampler(self, ranges: Sequence[tuple[torch.Tensor, int]]) -> Callable[[], object]:
        """One launch and one wait for all of them. An odd step meets every byte of a value in turn."""
        views = [torch.empty(0, dtype=torch.uint8, device=self.device)]
        for tensor, size in ranges:
            start = int(tensor.storage_offset()) * tensor.itemsize
            whole = views[0].new_empty(0).set_(tensor.untyped_storage(), start, (size,), (1,))
            views.append(whole[:: size // _SAMPLES | 1])
        last = b""

        def sample() -> bytes:
            nonlocal last
            if not self.vendor.runtime.is_current_stream_capturing():  # within which nothing may wait
                last = torch.cat(views).cpu().numpy().tobytes()
            return last

        return sample

    def memory_size(self) -> int:
        with self.vendor.runtime.device(self.device):
            self.vendor.runtime.empty_cache()  # what packing the weights has left with torch's allocator
        return int(self.vendor.runtime.mem_get_info(self.device)[0])

    def claim(self, local_rank: int) -> None:
        self.vendor.runtime.set_device(local_rank)

    def hardware(self) -> str:
        return str(self.vendor.runtime.get_device_name(self.device))

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def prepare(self, schedule: Schedule) -> DeviceExecutable:
        return DeviceExecutable(schedule, self.device, self.vendor, kernel_named)

    def capture(self, schedule: Schedule, run: Callable[[], object]) -> Callable[[], object]:
        return self._capturer.repeater(schedule, run)


@cache
def kernel_named(name: str) -> Kernel:
    kernel: Kernel = importlib.import_module(modules()[name]).KERNEL
    return kernel
