"""Finds the Backend of a device."""

from functools import cache

import torch

from atb_py.errors import AtbError
from atb_py.kernels.accelerator.ascend.vendor import Ascend
from atb_py.kernels.accelerator.backend import AcceleratorBackend
from atb_py.kernels.accelerator.vendor import Cuda, Vendor
from atb_py.kernels.backend import Backend
from atb_py.kernels.cpu.backend import CpuBackend

_VENDORS: dict[str, type[Vendor]] = {"cuda": Cuda, "npu": Ascend}


@cache
def backend_for(device: torch.device) -> Backend:
    if device.type == "cpu":
        return CpuBackend()
    if device.type in _VENDORS:
        return AcceleratorBackend(device, _VENDORS[device.type]())
    raise AtbError(f"device: expected cpu, cuda or npu, got {device}")


def find_device(name: str | torch.device) -> torch.device:
    """The device that tensors made for `name` are on, if plans can run there."""
    if str(name).startswith("npu"):
        Ascend()  # torch knows of the device only once torch_npu is loaded
    try:
        device = torch.empty(0, device=name).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise AtbError(f"device: {name!r} is not available: {str(error).splitlines()[0]}") from None
    return backend_for(device).device
