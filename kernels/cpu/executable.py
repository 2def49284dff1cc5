"""A schedule on the CPU: each stretch of kernel launches is one call into C++."""

from collections.abc import Sequence
from itertools import groupby

import torch

from atb_py.errors import AtbError
from atb_py.kernels.cpu import _native
from atb_py.kernels.cpu.isa import Kernels
from atb_py.kernels.cpu.memory import Arena, thread
from atb_py.kernels.schedule import ALIGNMENT, Schedule, Step, run_on_host
from atb_py.tiling.base.struct import Tiling, fingerprint

_ABSOLUTE = -1
_address = torch.Tensor.data_ptr

_Launch = tuple[Step, bool]  # and whether to run only its check


class CpuExecutable:
    def __init__(self, schedule: Schedule, kernels: Kernels) -> None:
        self._schedule = schedule
        tilings = {i: task for i, task in enumerate(schedule.tasks) if isinstance(task, Tiling)}
        tasks = [(_entry(kernels, tiling), tiling.to_bytes()) for tiling in tilings.values()]
        number = {task: i for i, task in enumerate(tilings)}
        addresses = _native_addresses(schedule)

        self._segments: list[tuple[_native.Executable | None, list[_Launch]]] = []
        for native, group in groupby(in_order(schedule), lambda launch: launch[0].task in number):
            launches, executable = list(group), None
            if native:
                calls = [(number[step.task], step.operands, check) for step, check in launches]
                executable = _native.Executable(tasks, calls, addresses, schedule.platform.cores)
            self._segments.append((executable, launches))
        native_size = max((native.memory_size for native, _ in self._segments if native), default=0)
        self.workspace_size = schedule.arena_size + native_size + ALIGNMENT

    def run(self, tensors: Sequence[torch.Tensor], workspace: torch.Tensor | None) -> None:
        if workspace is not None:
            return self._run(tensors, Arena(workspace))
        arenas = thread.arenas
        arena = arenas.pop() if arenas else None
        if arena is None or arena.size < self.workspace_size:
            arena = Arena.allocate(self.workspace_size)
        try:
            return self._run(tensors, arena)
        finally:
            arenas.append(arena)

    def _run(self, tensors: Sequence[torch.Tensor], arena: Arena) -> None:
        pointers = [*map(_address, tensors), arena.pointer]
        for native, launches in self._segments:
            if native is None:
                for step, _ in launches:
                    run_on_host(self._schedule, step, [*tensors, arena.memory, *self._schedule.constants])
            elif fault := native.run(pointers, arena.pointer + self._schedule.arena_size):
                launch, argument, position, value, expected, limit = fault
                place = f"{launches[launch][0].label}: {argument}"
                raise AtbError(f"{place}: expected {expected.format(limit)}, got {value} at index {position}")


def _entry(kernels: Kernels, tiling: Tiling) -> object:
    entry, compiled_for = kernels[tiling.kernel]
    if compiled_for != fingerprint(type(tiling)):
        module = type(tiling).__module__
        raise AtbError(f"the kernel {tiling.kernel} was compiled for other fields than {module} has: build it again")
    return entry


def in_order(schedule: Schedule) -> list[_Launch]:
    """The steps, each after the check of its index values."""
    launches = [(step, True) for step in schedule.first_checks]
    for step in schedule.steps:
        if step.checked:
            launches.append((step, True))
        launches.append((step, False))
    return launches


def _native_addresses(schedule: Schedule) -> list[tuple[int, int]]:
    """Constants never move, so their pointers are resolved once."""
    pointers = [constant.data_ptr() for constant in schedule.constants]
    first = schedule.tensor_count + 1
    return [
        (buffer, offset) if buffer < first else (_ABSOLUTE, pointers[buffer - first] + offset)
        for buffer, offset in schedule.addresses
    ]
