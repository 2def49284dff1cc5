"""A GPU's own clock."""

from collections.abc import Callable

import torch

from atb_py.bench.timing import Trial

BEYOND_CACHES = 256 << 20


def graphed(function: Callable[[], object]) -> Trial:
    """The device's time for a function, replayed as a CUDA graph so that no host cost is in it."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()

    def trial(replays: int = 10) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / replays

    trial.tensors = function  # type: ignore[attr-defined]  # the graph holds only their addresses
    return trial
