"""Runs the case list on a device, and a replayed graph."""

import math
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import atb_py as atb
from atb_py.check.case import LAYOUTS, Group, Tensors
from atb_py.check.compare import error, worst_error
from atb_py.check.interpreter import in_float64
from atb_py.kernels.devices import find_device


class Outcome(NamedTuple):
    case: str
    error: float  # as a share of the tolerance
    problem: str  # empty if it passed
    trace: str = ""  # of what it raised

    @classmethod
    def raised(cls, case: str, failure: BaseException) -> "Outcome":
        problem = f"{type(failure).__name__}: {str(failure).strip()[-300:]}"
        return cls(case, math.inf, problem, "".join(traceback.format_exception(failure)))


def run_group(group: Group, device: torch.device, *, turn: int | None = None) -> Iterator[Outcome]:
    """Each case in every dtype and layout or, given a first turn, once, as the dtypes and layouts take turns."""
    settings = [(dtype, layout) for layout in LAYOUTS for dtype in group.dtypes]
    for place, (dtype, layout) in enumerate(settings):
        for i, case in enumerate(group.make(Tensors(dtype, device, layout))):
            # The skew keeps cases that come in threes from always meeting one dtype.
            if turn is None or (turn + i + i // len(group.dtypes)) % len(settings) == place:
                name = f"{case.name} ({str(dtype).removeprefix('torch.')}, {layout})"
                yield outcome_of(name, partial(worst_error, case))


def failures(group: Group, device: str | torch.device = "cpu") -> list[str]:
    """Runs a group's cases in every dtype and layout, and describes those that miss their float64 references.

    >>> failures(group(torch.float32)(lambda t: [Case("a row", atb.softmax, t(9))]))
    []
    """
    outcomes = run_group(group, find_device(device))
    return [f"{outcome.case}: {outcome.problem}" for outcome in outcomes if outcome.problem]


def run_replay(device: torch.device) -> Iterator[Outcome]:
    yield outcome_of("a decode step, on new values four times", partial(_replay_error, device))


def outcome_of(name: str, measure: Callable[[], float]) -> Outcome:
    try:
        share = measure()
    except Exception as failure:  # whatever a device throws belongs in the report
        return Outcome.raised(name, failure)
    return Outcome(name, share, "" if share <= 1 else f"{share:.3g} times the tolerance")


def _replay_error(device: torch.device) -> float:
    t = Tensors(torch.float32, device)
    gamma, weight = t(64), t(8 * 16, 64, scale=0.1)

    def step(x: Any, keys: Any, values: Any, slots: Any, table: Any, lengths: Any) -> Any:
        q, k, v = atb.linear(atb.rms_norm(x, gamma), weight).unflatten(1, (-1, 16)).split([4, 2, 2], 1)
        keys, values = atb.reshape_and_cache(k, v, keys, values, slots)
        return atb.paged_attention(q, keys, values, table, lengths)

    inputs = [t(2, 64), t(2, 16, 2, 16), t(2, 16, 2, 16), t.ints([0, 16]), t.ints([[0], [1]]), t.ints([1, 1])]
    x, _, _, slots, _, lengths = inputs
    replay, shares = atb.graph(step).setup(inputs).bind(inputs), []
    for _ in range(4):
        [(truth, _)] = in_float64(step, *inputs)
        shares.append(error(replay()[0], truth))
        x.copy_(t(2, 64))
        slots += 1
        lengths += 1
    return max(shares)
