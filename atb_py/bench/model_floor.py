"""The least time that a language model's token could take."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from atb_py.bench import arithmetic, bandwidth
from atb_py.bench.timing import Trial
from atb_py.bench.turns import Player, Work
from atb_py.graphs.inspection.floors import products_of
from atb_py.kernels.schedule import Schedule
from atb_py.models.llm import LLM
from atb_py.tiling.attention.attention import AttentionTiling
from atb_py.tiling.linear.linear import LinearTiling

_LOOKUPS = ("embedding", "gather")  # kernels that read only a few rows of their table


class ModelFloor:
    """Worked out from the plan of one token's step."""

    def __init__(self, llm: LLM, int8: bool, peers: Path) -> None:
        self._llm, self._schedule = llm, llm._stepper.plan(1)._schedule
        self._reading = bandwidth.reading(peers)
        self._product, self._multiplying = arithmetic.multiplying(peers, ["fp32", "bf16", *["int8"] * int8])

    def of(self, ours: Player) -> tuple[str, Trial]:
        """Whichever takes longer for a token of our last turn: reading the weights and the cache, or the arithmetic."""
        bounds: dict[str, Trial] = {
            "read bandwidth": lambda: self._bytes(ours.work, ours.mean_context) * self._reading(),
            self._product: lambda: self._operations(ours.work, ours.mean_context) * self._multiplying(),
        }
        return max(bounds.items(), key=lambda bound: bound[1]())

    def _bytes(self, work: Work, context: float) -> float:
        layers = self._llm.decoder.layer_specs if work.room else ()
        kept = sum(x.bytes_per_token * min(context, x.window or context) + x.bytes_per_sequence for x in layers)
        return weight_bytes(self._llm, work.tokens) / work.tokens + kept

    def _operations(self, work: Work, context: float) -> float:
        products = 0.0
        for task in (self._schedule.tasks[step.task] for step in self._schedule.steps):
            if task.kernel == "pad" and not work.room:  # from here, a prompt's last token goes on alone
                break
            if isinstance(task, LinearTiling):
                products += products_of(task)
            elif isinstance(task, AttentionTiling):
                keys = min(context, task.scoring.window or context)
                products += keys * task.q.shape[2] * (task.q.shape[3] + task.out.shape[3])
        return 2 * products


def weight_bytes(llm: LLM, tokens: int = 1) -> float:
    """What a step reads of the plan's constants, at the size in which they are held, if experts are chosen evenly."""
    read = {x.buffer: x for x in _constants(llm._stepper.plan(1)._schedule)}
    return sum(x.nbytes * (1 - (1 - x.share) ** tokens) for x in read.values())


class _Read(NamedTuple):
    buffer: int
    nbytes: int
    share: float  # that one token needs


def _constants(schedule: Schedule) -> Iterator[_Read]:
    first = schedule.tensor_count + 1
    for step in schedule.steps:
        task = schedule.tasks[step.task]
        share = task.experts.numel / task.matrices if isinstance(task, LinearTiling) and task.experts else 1
        for buffer in (schedule.addresses[operand].buffer for operand in step.operands if task.kernel not in _LOOKUPS):
            if buffer >= first:
                yield _Read(buffer, schedule.constants[buffer - first].nbytes, share)
