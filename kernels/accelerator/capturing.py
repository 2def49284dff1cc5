"""Device graphs: which plans one may hold, and the memory that they share."""

import atexit
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from atb_py.kernels.accelerator.vendor import Replaying, Vendor
from atb_py.kernels.schedule import HostTask, Schedule

_Run = Callable[[], object]


def only_enqueues(task: HostTask, vendor: Vendor) -> bool:
    """Most references, and any user's function, may read values on the host, which a replay would not do again."""
    function = task.function
    return function in vendor.products or function is torch.Tensor.copy_ or getattr(function, "only_enqueues", False)


class _Pool:
    """The memory of the graphs that one stream replays. As they never run side by side, all can use the same."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream  # to capture on: torch's allocator reuses memory only within a stream
        self.first: Any = None  # torch frees a pool with its last graph, and cannot use it again


def _replay(replaying: Replaying, graph: Any, _pool: _Pool) -> None:
    """The pool is there to be kept alive."""
    replaying.replay(graph)


@contextmanager
def _without_collections() -> Iterator[None]:
    """One could destroy an earlier device graph, which is not allowed during a capture, and spoils it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Capturer:
    def __init__(self, device: torch.device, vendor: Vendor, *, warns: bool) -> None:
        self._device, self._vendor, self._warns = device, vendor, warns
        self._pools = weakref.WeakValueDictionary[Any, _Pool]()
        self._graphs, self._said, self._lock = weakref.WeakSet[Any](), set[str](), threading.Lock()

    def repeater(self, schedule: Schedule, run: _Run) -> _Run:
        for step in schedule.steps:
            if isinstance(task := schedule.tasks[step.task], HostTask) and not only_enqueues(task, self._vendor):
                self._say(f"{step.label} runs as `{task.kernel}`, which may wait for the device")
                return run
        replaying, replays = self._vendor.replaying(schedule), dict[Any, _Run]()

        def chosen() -> _Run:
            if not replaying.applies():
                return run
            if (stream := self._vendor.runtime.current_stream(self._device)) not in replays:
                replays[stream] = self._captured(run, replaying)
            return replays[stream]

        chosen()
        return lambda: chosen()()

    def _captured(self, run: _Run, replaying: Replaying) -> _Run:
        runtime, graph = self._vendor.runtime, self._vendor.new_graph()
        with self._lock, _without_collections(), runtime.device(self._device), replaying.capturing() as options:
            pool = self._pools.get(stream := runtime.current_stream()) or _Pool(runtime.Stream())
            handle = pool.first and pool.first.pool()
            try:  # other threads may go on using the device
                with runtime.graph(
                    graph, pool=handle, stream=pool.stream, capture_error_mode="thread_local", **options
                ):
                    run()
            except RuntimeError as error:
                runtime.set_stream(stream)  # which torch does not put back if it cannot end the capture
                self._say(f"the capture failed: {error}")
                return run
            self._pools[stream], pool.first = pool, pool.first or graph
            self._graphs.add(graph)
        # A process group cannot close while a graph holds its collectives, and the handler added last runs first.
        atexit.unregister(self._reset)
        atexit.register(self._reset)
        return partial(_replay, replaying, graph, pool)

    def _reset(self) -> None:
        for graph in list(self._graphs):
            graph.reset()

    def _say(self, reason: str) -> None:
        if self._warns and reason not in self._said:
            self._said.add(reason)
            warnings.warn(f"atb-py: a plan is launched step by step, not as one device graph: {reason}", stacklevel=2)
