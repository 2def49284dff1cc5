"""A schedule on an accelerator. Running it only enqueues work on the current stream."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from atb_py.errors import AtbError
from atb_py.kernels.accelerator.binding import Call, Pointer, bind
from atb_py.kernels.accelerator.vendor import Vendor
from atb_py.kernels.schedule import ALIGNMENT, Schedule, Step, run_on_host, tensor_at
from atb_py.kernels.triton.common.kernel import Kernel
from atb_py.tiling.base.platform import round_up
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.struct import WORD, Tiling

# Tilings that a caller's graph has captured. It may replay long after their plan has left the cache.
_captured: dict[int, torch.Tensor] = {}


class DeviceExecutable:
    def __init__(
        self, schedule: Schedule, device: torch.device, vendor: Vendor, kernel_named: Callable[[str], Kernel]
    ) -> None:
        self._schedule, self._device, self._runtime = schedule, device, vendor.runtime
        tilings = {i: task for i, task in enumerate(schedule.tasks) if isinstance(task, Tiling)}
        self._calls = {i: bind(task, kernel_named(task.kernel), schedule.platform) for i, task in tilings.items()}
        shared = max((tiling.workspace for tiling in tilings.values()), default=0)
        self.workspace_size = schedule.arena_size + shared + 2 * ALIGNMENT
        self._compiled = False

        data = [tiling.to_bytes() for tiling in tilings.values()]
        data = [words.ljust(round_up(len(words), ALIGNMENT), b"\0") for words in data]
        with self._runtime.device(device):
            if self._runtime.is_current_stream_capturing():
                raise AtbError("cannot plan while a device graph is captured; first make the call once outside it")
            self._words = vendor.upload(torch.from_numpy(np.frombuffer(b"".join(data), np.int64).copy()), device)
            self._streams = {self._runtime.current_stream()}
            self._uploaded = self._runtime.current_stream().record_event()
        starts = accumulate((len(words) // WORD for words in data), initial=0)
        self._tilings = {i: self._words[start:] for i, start in zip(tilings, starts, strict=False)}

    def run(self, tensors: Sequence[torch.Tensor], workspace: torch.Tensor | None) -> None:
        with self._runtime.device(self._device):
            self._join_stream()
            # torch's allocator keeps memory by stream, and by graph during a capture, so it is the arena's owner.
            if workspace is None:
                workspace = torch.empty(self.workspace_size, dtype=torch.uint8, device=self._device)
            arena = workspace[-workspace.data_ptr() % ALIGNMENT :]
            buffers = [*tensors, arena, *self._schedule.constants]
            for step in self._schedule.steps:
                if step.task not in self._calls:
                    run_on_host(self._schedule, step, buffers)
                for call in self._calls.get(step.task, ()):
                    # An idle launch compiles its kernel, so that no later size has to.
                    if call.programs or not self._compiled:
                        self._launch(call, step, buffers)
        self._compiled = True

    def _join_stream(self) -> None:
        """Another stream than the one that planned must wait for the upload, and hold off the memory's reuse."""
        stream = self._runtime.current_stream()
        if self._runtime.is_current_stream_capturing():
            _captured[id(self._words)] = self._words
        elif stream not in self._streams:
            stream.wait_event(self._uploaded)
            for tensor in (self._words, *self._schedule.constants):
                tensor.record_stream(stream)
            self._streams.add(stream)

    def _launch(self, call: Call, step: Step, buffers: Sequence[torch.Tensor]) -> None:
        def place(pointer: Pointer) -> torch.Tensor:
            buffer, offset = self._schedule.addresses[step.operands[pointer.operand]]
            return _pointer(buffers[buffer], offset, pointer.dtype)

        arguments: dict[str, Any] = {name: place(pointer) for name, pointer in call.pointers.items()}
        if "workspace" in call.function.arg_names:
            arena = buffers[self._schedule.tensor_count]
            arguments["workspace"] = _pointer(arena, self._schedule.arena_size, DType.FLOAT32)
        call.function[(max(call.programs, 1),)](t=self._tilings[step.task], **arguments, **call.constants)


def _pointer(base: torch.Tensor, offset: int, dtype: DType) -> torch.Tensor:
    """Triton takes an address and a dtype from a tensor. The view of an empty one may lie past its storage."""
    room = base.untyped_storage().nbytes() - base.storage_offset() * base.element_size() - offset
    return tensor_at(base, offset, TensorSpec((int(room >= dtype.itemsize),), dtype))
