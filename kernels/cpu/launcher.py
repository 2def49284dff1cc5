"""Runs schedules on the CPU: each stretch of kernel launches is one call into C++."""

import os
import threading
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch

from atb_py.kernels.cpu import _native, isa
from atb_py.kernels.schedule import ALIGNMENT, Schedule, Step, run_on_host
from atb_py.tiling._errors import AtbError
from atb_py.tiling._platform import Platform
from atb_py.tiling._struct import Tiling

_SC_LEVEL2_CACHE_SIZE = 191  # glibc's; Python has no name for it
_USUAL_L2 = 512 << 10
_HUGE_PAGE = 2 << 20
_ABSOLUTE = -1
_CPU = torch.device("cpu")

_Launch = tuple[Step, bool]  # and whether to run only its check


class CpuLauncher:
    device = _CPU
    packs_weights = True
    vendor = None
    least_arena_size = 0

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

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return _empty(shape, dtype)

    def prepare(self, schedule: Schedule) -> "_Executable":
        return _Executable(schedule, self._kernels)


def _empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    sizes: Sequence[Any] = shape or [()]  # torch parses loose sizes faster than a tuple
    tensor = torch.empty(*sizes, dtype=dtype, device=_CPU)
    # Faulting a large tensor in by small pages can cost more than the kernel that fills it.
    if tensor.nbytes >= 2 * _HUGE_PAGE:
        _native.advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class _Arena:
    def __init__(self, memory: torch.Tensor) -> None:
        self.memory = memory[-memory.data_ptr() % ALIGNMENT :]
        self.pointer, self.size = self.memory.data_ptr(), memory.numel()


class _Thread(threading.local):
    def __init__(self) -> None:
        # A stack, because a custom op may run a plan while its own plan's arena is in use.
        self.arenas: list[_Arena] = []


_thread = _Thread()


class _Executable:
    def __init__(self, schedule: Schedule, kernels: dict[str, object]) -> None:
        self._schedule = schedule
        tilings = {i: task for i, task in enumerate(schedule.tasks) if isinstance(task, Tiling)}
        tasks = [(kernels[tiling.kernel], tiling.to_bytes()) for tiling in tilings.values()]
        number = {task: i for i, task in enumerate(tilings)}
        addresses = _native_addresses(schedule)

        self._segments: list[tuple[_native.Executable | None, list[_Launch]]] = []
        for native, group in groupby(_launches(schedule), lambda launch: launch[0].task in number):
            launches, executable = list(group), None
            if native:
                calls = [(number[step.task], step.operands, check) for step, check in launches]
                executable = _native.Executable(tasks, calls, addresses, schedule.platform.cores)
            self._segments.append((executable, launches))
        native_size = max((native.memory_size for native, _ in self._segments if native), default=0)
        self.workspace_size = schedule.arena_size + native_size + ALIGNMENT

    def run(self, tensors: Sequence[torch.Tensor], workspace: torch.Tensor | None) -> None:
        if workspace is not None:
            return self._run(tensors, _Arena(workspace))
        arenas = _thread.arenas
        arena = arenas.pop() if arenas else None
        if arena is None or arena.size < self.workspace_size:
            arena = _Arena(_empty((max(self.workspace_size, CpuLauncher.least_arena_size),), torch.uint8))
        try:
            return self._run(tensors, arena)
        finally:
            arenas.append(arena)

    def _run(self, tensors: Sequence[torch.Tensor], arena: _Arena) -> None:
        pointers = [tensor.data_ptr() for tensor in tensors]
        if 0 in pointers and any(t.numel() and not t.untyped_storage().nbytes() for t in tensors):
            raise AtbError("expected tensors that hold data, got one whose storage was freed")
        pointers.append(arena.pointer)
        for native, launches in self._segments:
            if native is None:
                for step, _ in launches:
                    run_on_host(self._schedule, step, [*tensors, arena.memory, *self._schedule.constants])
            elif fault := native.run(pointers, arena.pointer + self._schedule.arena_size):
                launch, argument, position, value, expected, limit = fault
                place = f"{launches[launch][0].label}: {argument}"
                raise AtbError(f"{place}: expected {expected.format(limit)}, got {value} at index {position}")


def _launches(schedule: Schedule) -> list[_Launch]:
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
