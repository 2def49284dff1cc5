"""Finds the launcher of a device."""

from functools import cache

import torch

from atb_py.kernels.accelerator.launcher import AcceleratorLauncher
from atb_py.kernels.accelerator.vendor import Ascend, Cuda, Vendor
from atb_py.kernels.cpu.launcher import CpuLauncher
from atb_py.kernels.schedule import Launcher
from atb_py.tiling._errors import AtbError

_VENDORS: dict[str, type[Vendor]] = {"cuda": Cuda, "npu": Ascend}


@cache
def launcher_for(device: torch.device) -> Launcher:
    if device.type == "cpu":
        return CpuLauncher()
    if device.type in _VENDORS:
        return AcceleratorLauncher(device, _VENDORS[device.type]())
    raise AtbError(f"device: expected cpu, cuda or npu, got {device}")


def find_device(name: str | torch.device) -> torch.device:
    """The device that tensors made for `name` are on, if plans can run there."""
    if str(name).startswith("npu"):
        Ascend()  # torch knows of the device only once torch_npu is loaded
    try:
        device = torch.empty(0, device=name).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise AtbError(f"device: {name!r} is not available: {str(error).splitlines()[0]}") from None
    return launcher_for(device).device
