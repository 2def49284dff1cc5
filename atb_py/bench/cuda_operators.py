"""Single operators on a GPU, against torch eager and torch.compile, all under CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch

from atb_py.bench.cuda_timing import BEYOND_CACHES, graphed
from atb_py.bench.operators import PEER_SLACK, as_list, check_outputs, truth_of
from atb_py.bench.report import Row
from atb_py.bench.timing import Trial, best, interleave
from atb_py.bench.workloads import Workload

_MAX_COPIES = 64


def measure(device: torch.device, workload: Workload, rounds: int, compiled: bool) -> Row:
    on_host = workload.make()
    truth, tensors = truth_of(workload, on_host), [x.to(device) for x in on_host]
    peers = {"eager, graphed": workload.plain}
    if compiled:
        torch.compiler.reset()
        peers["compile, graphed"] = torch.compile(workload.plain, dynamic=False)
    check_outputs(workload.name, out := as_list(workload.ours(*tensors)), truth)
    for name, peer in peers.items():
        check_outputs(f"{workload.name}, {name}", peer(*tensors), truth, PEER_SLACK)

    traffic = workload.traffic or sum(x.nbytes for x in (*tensors, *out))
    trials = {name: _rotating(f, tensors, traffic) for name, f in {**peers, "ours": workload.ours}.items()}
    trials["copy"] = _rotating(torch.clone, [torch.ones(traffic // 2, dtype=torch.uint8, device=device)], traffic)
    figures = interleave(trials, rounds)
    name = best({name: figures[name] for name in peers})
    return Row(workload.name, figures["ours"], name, figures[name], "a copy", figures["copy"])


def _rotating(function: Callable[..., Any], tensors: list[torch.Tensor], traffic: int) -> Trial:
    """Times calls that take turns on copies of the tensors, so that a large one does not find them in the L2 cache."""
    copies = [[x.clone() for x in tensors] for _ in range(min(BEYOND_CACHES // traffic + 2, _MAX_COPIES))]
    trial = graphed(lambda: [function(*copy) for copy in copies])
    return lambda: trial() / len(copies)
