"""The real accelerator backend, over CPU tensors and a stand-in for torch.cuda or torch.npu."""

import contextlib
import importlib.util
from types import SimpleNamespace

import torch

from atb_py.graphs.running import units
from atb_py.graphs.running.cache import PlanCache
from atb_py.kernels import devices
from atb_py.kernels.accelerator.backend import AcceleratorBackend
from atb_py.kernels.accelerator.executable import DeviceExecutable
from atb_py.kernels.accelerator.vendor import Vendor
from atb_py.tiling.accelerator import ASCEND_910B, H100

CPU = torch.device("cpu")
ON_ASCEND = importlib.util.find_spec("ascendnpuir") is not None
PLATFORM = ASCEND_910B if ON_ASCEND else H100


class Stream:
    def record_event(self):
        return object()

    def wait_event(self, _event):
        pass


class Graph:
    """Like a device graph, it runs nothing when captured, and replays on the tensors of the capture."""

    def __init__(self):
        self.runs, self.replays, self.memory = [], 0, None

    def pool(self):
        return self.memory

    def reset(self):
        self.runs = None

    def replay(self):
        self.replays += 1
        for run in self.runs:
            run()


class SimulatedVendor(Vendor):
    triton_advice = "install Triton"
    collectives = "gloo"

    def __init__(self, monkeypatch):
        self.graphs, self.capturing, self.stream, run = [], None, Stream(), DeviceExecutable.run
        self.runtime = SimpleNamespace(
            Stream=Stream,
            current_stream=lambda _=None: self.stream,
            set_stream=lambda stream: setattr(self, "stream", stream),
            device=contextlib.nullcontext,
            get_device_name=lambda _: "a simulation",
            empty_cache=lambda: None,
            mem_get_info=lambda _: (1 << 30, 1 << 30),
            graph=self._capture,
            is_current_stream_capturing=lambda: self.capturing is not None,
        )

        def run_or_record(*arguments):
            return self.capturing.runs.append(lambda: run(*arguments)) if self.capturing else run(*arguments)

        monkeypatch.setattr(DeviceExecutable, "run", run_or_record)

    @contextlib.contextmanager
    def _capture(self, graph, pool=None, **_options):
        self.capturing, graph.memory = graph, pool or object()
        try:
            yield
        finally:
            self.capturing = None

    def platform(self, device):
        return PLATFORM

    def new_graph(self):
        self.graphs.append(Graph())
        return self.graphs[-1]

    def upload(self, values, device):
        return values


def simulating(monkeypatch):
    return planning_for(SimulatedVendor(monkeypatch), monkeypatch)


@contextlib.contextmanager
def planning_for(vendor, monkeypatch):
    """Within this, plans for CPU tensors are an accelerator's. Gives the vendor."""
    monkeypatch.setattr(devices, "CpuBackend", lambda: AcceleratorBackend(CPU, vendor))
    monkeypatch.setattr(units, "_plans", PlanCache(units._function, units._CAPACITY))
    devices.backend_for.cache_clear()
    try:
        yield vendor
    finally:
        devices.backend_for.cache_clear()
