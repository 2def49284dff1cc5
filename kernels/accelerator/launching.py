"""A plan's steps, with all that is the same in every run worked out beforehand."""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atb_py.errors import naming
from atb_py.kernels.accelerator.binding import Call
from atb_py.kernels.schedule import Address, HostTask, Schedule, Step, run_on_host, tensor_at
from atb_py.tiling.base.spec import DType, TensorSpec

POINTER_ALIGNMENT = 16  # Triton compiles anew for a pointer that is less aligned

_compiled: dict[Hashable, Any] = {}  # by device, variant and alignments. Triton's interpreter gives None


class Frame:
    """The memory of one run."""

    def __init__(self, buffers: Sequence[Tensor], pointers: list[int]) -> None:
        self.buffers, self.pointers = buffers, pointers
        self._arenas: dict[DType, tuple[Tensor, int]] = {}

    def in_arena(self, place: Address, spec: TensorSpec) -> Tensor:
        """A view of a view, as that is quicker to make than `tensor_at`'s."""
        dtype = spec.dtype
        if dtype not in self._arenas:
            arena = self.buffers[place.buffer]
            typed = tensor_at(arena, 0, TensorSpec((len(arena) // dtype.itemsize,), dtype))
            self._arenas[dtype] = typed, int(typed.storage_offset())
        typed, start = self._arenas[dtype]
        return typed.as_strided(spec.shape, spec.strides, start + place.offset // dtype.itemsize)


class Operand(NamedTuple):
    number: int  # among a frame's pointers
    place: Address
    dtype: DType


class KernelLaunch:
    """For pointers that are aligned in one way.

    Called by name and with tensors, Triton spends most of a launch on finding its compiled kernel. That is done once
    for a variant. From then on, the kernel is handed plain addresses.
    """

    def __init__(self, call: Call, operands: dict[str, Operand], device: torch.device, pointers: list[int]) -> None:
        self._call, self._operands = call, operands
        dtypes = [operand.dtype for operand in operands.values()]
        self.variant = (device, call.function, *call.constants.items(), *operands, *dtypes)
        self._run = self._shortcut([pointers[operand.number] for operand in operands.values()]) or self._by_name

    def __call__(self, frame: Frame) -> None:
        self._run(frame)

    def _key(self, pointers: Sequence[int]) -> Hashable:
        return self.variant, *[pointer % POINTER_ALIGNMENT == 0 for pointer in pointers]

    def _by_name(self, frame: Frame) -> None:
        """An idle launch comes here once too, and only compiles its kernel, before a later size needs it."""
        call = self._call
        tensors = {name: _pointer(frame, operand) for name, operand in self._operands.items()}
        kernel = call.function.run(grid=(call.programs,), warmup=not call.programs, **tensors, **call.constants)
        _compiled[self._key([tensor.data_ptr() for tensor in tensors.values()])] = kernel
        self._run = self._shortcut([frame.pointers[x.number] for x in self._operands.values()]) or self._by_name

    def _shortcut(self, pointers: Sequence[int]) -> Callable[[Frame], object] | None:
        call, key = self._call, self._key(pointers)
        if key in _compiled and not call.programs:
            return lambda _: None
        if (kernel := _compiled.get(key)) is None:
            return None
        # Newer Tritons take the constants too, and older ones do not.
        names = [name for name in call.function.arg_names if name in kernel.src.signature]
        fixed = [call.constants.get(name) for name in names if name not in self._operands]
        given = [name for name in names if name in self._operands]
        order = given + [name for name in names if name not in self._operands]
        pick = itemgetter(*(self._operands[name].number for name in given))  # a tuple: there is `t`, and an output
        arrange, launch, rest = itemgetter(*map(order.index, names)), kernel[call.programs, 1, 1], tuple(fixed)
        return lambda frame: launch(*arrange(pick(frame.pointers) + rest))


def _pointer(frame: Frame, operand: Operand) -> Tensor:
    """Triton takes an address and a dtype from a tensor. The view of an empty one may lie past its storage."""
    base, offset = frame.buffers[operand.place.buffer], operand.place.offset
    room = base.untyped_storage().nbytes() - base.storage_offset() * base.element_size() - offset
    return tensor_at(base, offset, TensorSpec((int(room >= operand.dtype.itemsize),), operand.dtype))


def host_launch(schedule: Schedule, step: Step, *, trusted: bool) -> Callable[[Frame], None]:
    """A user's function gets tensors of its own each time. The library's may share views, and keep those of weights."""
    task, arena = schedule.tasks[step.task], schedule.tensor_count
    assert isinstance(task, HostTask)
    if not trusted:
        return lambda frame: run_on_host(schedule, step, frame.buffers)

    def finder(place: Address, spec: TensorSpec | None) -> Callable[[Frame], Tensor | None]:
        if spec is None:
            return lambda _: None
        if place.buffer > arena:
            constant = _part_of(schedule.constants[place.buffer - arena - 1], place.offset, spec)
            return lambda _: constant
        if place.buffer == arena and spec.numel:
            return lambda frame: frame.in_arena(place, spec)
        return lambda frame: tensor_at(frame.buffers[place.buffer], place.offset, spec)

    finders = [finder(schedule.addresses[i], spec) for i, spec in zip(step.operands, task.specs, strict=True)]
    function, named = task.function, naming(step.label)

    def launch(frame: Frame) -> None:
        with named:
            function(*[find(frame) for find in finders])

    return launch


def _part_of(constant: Tensor, offset: int, spec: TensorSpec) -> Tensor:
    """The whole of it is the very tensor, as a view would lose the layout that a library has given it."""
    if (offset, spec.shape, spec.strides, spec.dtype) == (
        0,
        constant.shape,
        constant.stride(),
        DType.of(constant.dtype),
    ):
        return constant
    with torch.inference_mode(False):
        return tensor_at(constant, offset, spec)
