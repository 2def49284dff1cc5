"""Finds the launcher of a device."""

from functools import cache

import torch

from atb_py.kernels.cpu.launcher import CpuLauncher
from atb_py.kernels.schedule import Launcher
from atb_py.tiling._errors import AtbError


@cache
def launcher_for(device: torch.device) -> Launcher:
    if device.type == "cpu":
        return CpuLauncher()
    raise AtbError(f"device: expected cpu, got {device}")


def find_device(name: str | torch.device) -> torch.device:
    """The device that tensors made for `name` are on, if plans can run there."""
    try:
        device = torch.empty(0, device=name).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise AtbError(f"device: {name!r} is not available: {str(error).splitlines()[0]}") from None
    return launcher_for(device).device
