"""A schedule on an accelerator. Running it only enqueues work on the current stream."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch

from atb_py.errors import AtbError
from atb_py.kernels.accelerator.binding import Call, bind
from atb_py.kernels.accelerator.capturing import only_enqueues
from atb_py.kernels.accelerator.launching import POINTER_ALIGNMENT, Frame, KernelLaunch, Operand, host_launch
from atb_py.kernels.accelerator.vendor import Vendor
from atb_py.kernels.schedule import ALIGNMENT, Address, HostTask, Schedule, Step
from atb_py.kernels.triton.common.kernel import Kernel
from atb_py.tiling.base.platform import round_up
from atb_py.tiling.base.spec import DType
from atb_py.tiling.base.struct import Tiling

# Tilings that a caller's graph has captured. It may replay long after their plan has left the cache.
_captured: dict[int, torch.Tensor] = {}


class DeviceExecutable:
    def __init__(
        self, schedule: Schedule, device: torch.device, vendor: Vendor, kernel_named: Callable[[str], Kernel]
    ) -> None:
        self._schedule, self._device, self._vendor, self._runtime = schedule, device, vendor, vendor.runtime
        tilings = {i: task for i, task in enumerate(schedule.tasks) if isinstance(task, Tiling)}
        self._calls = {i: bind(task, kernel_named(task.kernel), schedule.platform) for i, task in tilings.items()}
        shared = max((tiling.workspace for tiling in tilings.values()), default=0)
        self.workspace_size = schedule.arena_size + shared + 2 * ALIGNMENT

        data = [tiling.to_bytes() for tiling in tilings.values()]
        data = [words.ljust(round_up(len(words), ALIGNMENT), b"\0") for words in data]
        with self._runtime.device(device):
            if self._runtime.is_current_stream_capturing():
                raise AtbError("cannot plan while a device graph is captured; first make the call once outside it")
            self._words = vendor.upload(torch.from_numpy(np.frombuffer(b"".join(data), np.int64).copy()), device)
            self._streams = {self._runtime.current_stream()}
            self._uploaded = self._runtime.current_stream().record_event()
        # After the schedule's addresses come the kernels' shared workspace, and each task's tiling.
        arena, starts = schedule.tensor_count, [*accumulate(map(len, data), initial=0)][:-1]
        words = [Address(arena + 1 + len(schedule.constants), start) for start in starts]
        self._places = [*schedule.addresses, Address(arena, schedule.arena_size), *words]
        self._tilings = {i: index for index, i in enumerate(tilings, len(schedule.addresses) + 1)}
        self._buffers, self._offsets = np.array(self._places, np.int64).T
        self._launches: dict[bytes, list[Callable[[Frame], None]]] = {}  # by which pointers are aligned

    def run(self, tensors: Sequence[torch.Tensor], workspace: torch.Tensor | None) -> None:
        with self._runtime.device(self._device), torch.no_grad():
            self._join_stream()
            # torch's allocator keeps memory by stream, and by graph during a capture, so it is the arena's owner.
            if workspace is None:
                workspace = torch.empty(self.workspace_size, dtype=torch.uint8, device=self._device)
            arena = workspace[-workspace.data_ptr() % ALIGNMENT :]
            buffers = [*tensors, arena, *self._schedule.constants, self._words]
            pointers = np.array([*map(torch.Tensor.data_ptr, buffers)], np.int64)[self._buffers] + self._offsets
            frame, aligned = Frame(buffers, pointers.tolist()), (pointers % POINTER_ALIGNMENT == 0).tobytes()
            if (launches := self._launches.get(aligned)) is None:
                launches = [launch for step in self._schedule.steps for launch in self._prepare(step, frame)]
                self._launches[aligned] = launches
            for launch in launches:
                launch(frame)

    def _prepare(self, step: Step, frame: Frame) -> list[Callable[[Frame], None]]:
        if isinstance(task := self._schedule.tasks[step.task], HostTask):
            return [host_launch(self._schedule, step, trusted=only_enqueues(task, self._vendor))]
        calls = self._calls[step.task]
        return [KernelLaunch(call, self._operands(call, step), self._device, frame.pointers) for call in calls]

    def _operands(self, call: Call, step: Step) -> dict[str, Operand]:
        found = {name: (step.operands[pointer.operand], pointer.dtype) for name, pointer in call.pointers.items()}
        found["t"] = self._tilings[step.task], DType.INT64
        if "workspace" in call.function.arg_names:
            found["workspace"] = len(self._schedule.addresses), DType.FLOAT32
        return {name: Operand(index, self._places[index], dtype) for name, (index, dtype) in found.items()}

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
