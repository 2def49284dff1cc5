"""Attention in a device graph. Its lengths are no tensor, so torch_npu must be given them anew before each replay."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from atb_py.kernels.accelerator.ascend.attention import PagedAttention
from atb_py.kernels.accelerator.ascend.library import torch_npu
from atb_py.kernels.accelerator.vendor import Replaying
from atb_py.kernels.schedule import HostTask, Schedule


def replaying(schedule: Schedule) -> Replaying:
    tasks = (schedule.tasks[step.task] for step in schedule.steps)
    attending = [task for task in tasks if isinstance(task, HostTask) and isinstance(task.function, PagedAttention)]
    return _WithLengths(attending) if attending else Replaying()


class _WithLengths(Replaying):
    """The graph holds one call of the operator for each layer, and so serves batches in which all sequences decode."""

    def __init__(self, tasks: list[Any]) -> None:
        self._tasks = tasks
        self._read = {task.function.lengths: task.function.lengths.tensors for task in tasks}
        self._keys: dict[HostTask, list[int] | None] = {}

    def applies(self) -> bool:
        for lengths, tensors in self._read.items():
            lengths(*tensors)
        self._keys = {task: task.function.keys_of_a_decode(task.specs) for task in set(self._tasks)}
        return None not in self._keys.values()

    @contextmanager
    def capturing(self) -> Iterator[dict[str, Any]]:
        with ExitStack() as stack:
            for lengths in self._read:
                stack.enter_context(lengths.frozen())
            stack.callback(_leave_modes, len(_get_current_dispatch_mode_stack()))
            yield {"auto_dispatch_capture": True}

    def replay(self, graph: Any) -> None:
        """The update has a stream of its own, on which it must not overtake the last replay."""
        graph.graph_dispatch_mode.update_stream.wait_stream(torch_npu().npu.current_stream())
        graph.update([{"actual_seq_kvlen": self._keys[task]} for task in self._tasks])
        graph.replay()


def _leave_modes(depth: int) -> None:
    """If a capture fails to end, torch_npu stays in its mode, where attention waits for an update for ever."""
    for mode in reversed(_get_current_dispatch_mode_stack()[depth:]):
        mode.__exit__(None, None, None)
