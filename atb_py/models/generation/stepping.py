"""Runs LLM's steps. An accelerator also chooses the tokens, and replays a device graph for each size of decode step."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.running.plan import Plan
from atb_py.graphs.tracing.traced import record
from atb_py.kernels.devices import backend_for
from atb_py.kernels.known_values import knowing
from atb_py.models.decoder import VARYING, Decoder
from atb_py.models.families.lora import LoraBatch
from atb_py.models.families.step import Batch, KVMemory
from atb_py.models.generation.batching import Columns, Run, columns_of, split
from atb_py.models.generation.buckets import Buckets
from atb_py.models.generation.kv_pool import KVPool, layout_of
from atb_py.models.generation.sampling import Logits
from atb_py.models.peers import expect_same, mark_of, poll
from atb_py.ops.collectives.all_gather import AllGather
from atb_py.ops.collectives.collective import Ranks
from atb_py.ops.sampling.choose import Choose, Draw
from atb_py.tiling.base.platform import power_of_two

# What a step gives for a run: its next token if it had a Draw, or else the logits to choose that from.
Outcome = int | Logits

_VARYING = {**VARYING, "draws": {0: "sequences"}, "marks": {0: "sequences"}}


class Stepper:
    """Gives the logits of every run. For one thread at a time."""

    chooses = False  # whether a run's Draw is heeded

    def __init__(self, decoder: Decoder, pool: KVPool) -> None:
        self.decoder, self.pool = decoder, pool

    @property
    def _graph(self) -> FunctionGraph:
        """Not kept here, or it would outlast the decoder, whose end is what frees the weights."""
        return self.decoder.step

    def __call__(self, runs: Sequence[Run], lora: LoraBatch | None = None) -> Sequence[Outcome]:
        self._compare_ranks(runs)
        logits: Sequence[Logits] = self._call(self._graph, self.columns(runs), lora).float().numpy()
        return logits

    def every_logit(self, run: Run, lora: LoraBatch | None) -> Tensor:
        """Those of every token, on the device."""
        self._compare_ranks([run])
        logits: Tensor = self.decoder.head(self._call(self.decoder.body, self.columns([run]), lora))
        return logits

    def plan(self, tokens: int = 1, lora: LoraBatch | None = None) -> Plan:
        """For a sequence's first step. Planning is what reads and packs the weights."""
        columns = self._inputs([Run.example(self.pool.layout, [0] * tokens)])
        return cast(Plan, self._call(self._graph._setup, columns, lora))

    def columns(self, runs: Sequence[Run]) -> Columns:
        return columns_of(runs, scaled=self.decoder._config.rope_limit is not None)

    def _inputs(self, runs: Sequence[Run]) -> Columns:
        return self.columns(runs)

    def _compare_ranks(self, runs: Sequence[Run]) -> None:
        if self.decoder._ranks.size > 1:
            expect_same(poll(self.decoder._ranks, self.decoder.device, _mark(runs)))

    def _call(self, graph: Any, columns: Columns, lora: LoraBatch | None) -> Any:
        batch, extras = split(columns)
        return graph(batch, self.pool.memory, *[lora] if lora else [], **extras)


class DeviceStepper(Stepper):
    """One graph leads from token ids to the next ones, and the host waits only to read those."""

    chooses = True

    def __init__(self, decoder: Decoder, pool: KVPool, *, replays: bool = True) -> None:
        super().__init__(decoder, pool)
        self._replays, self._choosing = replays, _with_choice(decoder.step, decoder._ranks)
        self._buckets = Buckets(self._graph, decoder.device)
        self._last_size = 0  # of a bucket

    def __del__(self) -> None:
        """The decoder's end collects what holds the weights, so these must not outlast it by even a moment."""
        for name in ("_choosing", "_buckets"):
            vars(self).pop(name, None)

    def __call__(self, runs: Sequence[Run], lora: LoraBatch | None = None) -> Sequence[Outcome]:
        columns = self._inputs(runs)
        if len(columns["token_ids"]) > len(runs) or lora or not self._replays:
            self._compare_ranks(runs)
            logits, numbers = self._call(self._graph, columns, lora)
        else:
            # Collectives of unequal sizes may never end, so a rank that changes its size does not go ahead on trust.
            if (size := power_of_two(len(runs))) != self._last_size:
                self._compare_ranks(runs)
                self._last_size = size
            logits, numbers = self._buckets.step(columns, self.pool.memory, [run.end for run in runs])
        read, marks = numbers.tolist(), len(numbers) - len(logits)
        expect_same(read[:marks])
        outcomes = read[marks : marks + len(runs)]
        # Logits that are not finite give no token, and the host says what is wrong with them.
        if rows := [i for i, run in enumerate(runs) if run.draw is None or outcomes[i] < 0]:
            for i, row in zip(rows, logits[rows].cpu().float().numpy(), strict=True):
                outcomes[i] = row
        return cast(list[Outcome], outcomes)

    @property
    def _graph(self) -> FunctionGraph:
        return self._choosing

    def _inputs(self, runs: Sequence[Run]) -> Columns:
        draws = torch.tensor([run.draw or Draw() for run in runs], dtype=torch.float32, device="cpu")
        columns = {**self.columns(runs), "draws": draws}
        if self.decoder._ranks.size > 1:  # in the bytes that `poll` sends, so that each can meet the other
            columns["marks"] = torch.full((len(runs), 1), _mark(runs), device="cpu").view(torch.int32)
        return columns

    def _call(self, graph: Any, columns: Columns, lora: LoraBatch | None) -> Any:
        moved = {name: column.to(self.decoder.device, non_blocking=True) for name, column in columns.items()}
        with knowing(*((moved[name], columns[name].tolist()) for name in ("seq_lens", "query_start_loc"))):
            return super()._call(graph, moved, lora)


def _mark(runs: Sequence[Run]) -> int:
    return mark_of([(bool(run.chain.salt), run.start, run.tokens) for run in runs])


def _with_choice(logits_of: FunctionGraph, ranks: Ranks) -> FunctionGraph:
    """Gives the logits, and all that the host reads in one vector: any ranks' marks, and then the tokens."""

    def step(batch: Batch, kv: KVMemory, lora: LoraBatch | None = None, *, draws: Tensor, **extras: Tensor) -> Any:
        marks = record(AllGather(ranks), extras.pop("marks")[0])[0][:, 0] if ranks.size > 1 else None
        logits = logits_of(batch, kv, lora, **extras)
        [tokens] = record(Choose(), logits, draws)
        return logits, tokens if marks is None else torch.cat([marks, tokens])

    return FunctionGraph(step, logits_of._function.options, _VARYING)


def stepper_for(decoder: Decoder, pool: KVPool) -> Stepper:
    return (DeviceStepper if backend_for(decoder.device).replays else Stepper)(decoder, pool)


def load_before_sizing(decoder: Decoder) -> None:
    """Where a device says what is free, a pool is sized by that, once the weights have taken their share."""
    if backend_for(decoder.device).counts_free_memory:
        stepper_for(decoder, KVPool(decoder, layout_of(decoder).bytes_for(1))).plan()
