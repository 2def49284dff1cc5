"""Single operators on the CPU, against the best of torch eager and torch.compile."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from atb_py.bench import floors
from atb_py.bench.report import Row
from atb_py.bench.timing import best, interleave, repeating
from atb_py.bench.workloads import Workload, workloads
from atb_py.check.compare import error
from atb_py.errors import AtbError

# Peers round between their steps, so they need some multiple of the tolerance that we are held to.
PEER_SLACK = 8


def operator_rows(only: str, measure: Callable[[Workload], Row]) -> Iterator[Row]:
    for workload in workloads():
        if re.search(only, workload.name, re.IGNORECASE):
            torch.manual_seed(0)
            with torch.no_grad():
                row = measure(workload)
            yield row


def as_list(results: Any) -> list[torch.Tensor]:
    return [results] if isinstance(results, torch.Tensor) else list(results)


def truth_of(workload: Workload, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    wide = [x.to(torch.promote_types(x.dtype, torch.float64)) if x.dtype != torch.int32 else x for x in tensors]
    return as_list(workload.plain(*wide))


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """A prime stride reaches every column and every block, at a small part of the cost."""
    return tensor.flatten()[:: 1 if tensor.numel() < 2**20 else 61]


def check_outputs(name: str, results: Any, truth: Sequence[torch.Tensor], slack: float = 1) -> None:
    pairs = zip(as_list(results), truth, strict=True)
    worst = max(error(_sample(result), _sample(true)) for result, true in pairs)
    if worst > slack:
        raise AtbError(f"{name}: the outputs are {worst:.3g} tolerances from float64, so their time means nothing")


def measure(workload: Workload, rounds: int, compiled: bool) -> Row:
    tensors = workload.make()
    truth, out = truth_of(workload, tensors), as_list(workload.ours(*tensors))
    check_outputs(workload.name, out, truth)
    peers = {name: partial(peer, *tensors) for name, peer in _peers(workload, tensors, compiled).items()}
    for name, peer in peers.items():
        check_outputs(f"{workload.name}, {name}", peer(), truth, PEER_SLACK)
    del truth

    trials = {name: repeating(peer) for name, peer in peers.items()}
    trials["ours"] = repeating(partial(workload.ours, *tensors))
    trials["out"] = repeating(partial(workload.ours, *tensors, out=out))
    trials["copy"] = floors.copying(workload.traffic or sum(x.nbytes for x in (*tensors, *out)))
    figures = interleave(trials, rounds)
    name = best({name: figures[name] for name in peers})
    return Row(workload.name, figures["ours"], name, figures[name], "a copy", figures["copy"], figures["out"])


def _peers(workload: Workload, tensors: Sequence[torch.Tensor], compiled: bool) -> dict[str, Callable[..., Any]]:
    def through_fp32(*inputs: torch.Tensor) -> Any:
        results = workload.plain(*(x.float() if x.dtype == torch.bfloat16 else x for x in inputs))
        return [result.bfloat16() for result in as_list(results)]

    peers = {"eager": workload.plain}
    if tensors[0].dtype == torch.bfloat16:  # which is slow in torch on CPUs that lack instructions for it
        peers["eager, fp32"] = through_fp32
    if compiled:
        torch.compiler.reset()
        peers |= {name.replace("eager", "compile"): torch.compile(peer, dynamic=False) for name, peer in peers.items()}
    return peers
