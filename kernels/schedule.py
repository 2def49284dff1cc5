"""What a plan hands to a device's Backend, and gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from atb_py.errors import naming
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.struct import Tiling

ALIGNMENT = 64  # of the arena, and of each value within it

TORCH_DTYPES: dict[DType, torch.dtype] = {
    dtype: getattr(torch, str(dtype)) for dtype in DType if dtype is not DType.NONE
}


class Address(NamedTuple):
    buffer: int  # the call's tensors come first, then the arena, then the constants
    offset: int  # in bytes


@dataclass(frozen=True)
class HostTask:
    """Work done in Python: a reference, a user's function, a vendor's library. It writes its own outputs."""

    kernel: str
    function: Callable[..., object]
    specs: tuple[TensorSpec | None, ...]


class Step(NamedTuple):
    task: int
    operands: tuple[int, ...]  # indices of addresses; 0 stands for an absent tensor
    label: str  # the op and the node
    checked: bool  # its index values are computed within the plan, and so are checked just before it


@dataclass(frozen=True)
class Schedule:
    """A plan's launches at one size. Steps that differ only in their addresses share a task."""

    platform: Platform
    tasks: Sequence[Tiling | HostTask]
    steps: Sequence[Step]
    first_checks: Sequence[Step]  # steps whose index values are given, and are checked before anything runs
    addresses: Sequence[Address]
    tensor_count: int
    arena_size: int
    constants: Sequence[torch.Tensor]


class Executable(Protocol):
    workspace_size: int

    def run(self, tensors: Sequence[torch.Tensor], workspace: torch.Tensor | None) -> None:
        """Without a workspace, uses the arena of the calling thread or stream."""


def tensor_at(base: torch.Tensor, offset: int, spec: TensorSpec) -> torch.Tensor:
    """The tensor that `spec` describes, `offset` bytes into `base`."""
    start = base.storage_offset() * base.element_size() + offset if spec.numel else 0
    view = torch.empty(0, dtype=TORCH_DTYPES[spec.dtype], device=base.device)
    return view.set_(base.untyped_storage(), int(start) // spec.dtype.itemsize, spec.shape, spec.strides)


def run_on_host(schedule: Schedule, step: Step, buffers: Sequence[torch.Tensor]) -> None:
    task = schedule.tasks[step.task]
    assert isinstance(task, HostTask)
    places = [schedule.addresses[operand] for operand in step.operands]
    # Outside inference mode tensors count their writes, which is how a stray one is noticed.
    with torch.inference_mode(False):
        operands = [
            spec and tensor_at(buffers[place.buffer], place.offset, spec)
            for place, spec in zip(places, task.specs, strict=True)
        ]
    with torch.no_grad(), naming(step.label):
        task.function(*operands)
