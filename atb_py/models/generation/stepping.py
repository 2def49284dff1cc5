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
from atb_py.ops.sampling.choose import Choose, Draw

# What a step gives for a run: its next token if it had a Draw, or else the logits to choose that from.
Outcome = int | Logits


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
        logits: Sequence[Logits] = self._call(self._graph, self.columns(runs), lora).float().numpy()
        return logits

    def every_logit(self, run: Run, lora: LoraBatch | None) -> Tensor:
        """Those of every token, on the device."""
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

    def _call(self, graph: Any, columns: Columns, lora: LoraBatch | None) -> Any:
        batch, extras = split(columns)
        return graph(batch, self.pool.memory, *[lora] if lora else [], **extras)


class DeviceStepper(Stepper):
    """One graph leads from token ids to the next ones, and the host waits only to read those."""

    chooses = True

    def __init__(self, decoder: Decoder, pool: KVPool, *, replays: bool = True) -> None:
        super().__init__(decoder, pool)
        self._replays, logits_of = replays, decoder.step

        def step(batch: Batch, kv: KVMemory, lora: LoraBatch | None = None, *, draws: Tensor, **extras: Tensor) -> Any:
            logits = logits_of(batch, kv, lora, **extras)
            return logits, record(Choose(), logits, draws)[0]

        self._choosing = FunctionGraph(step, logits_of._function.options, {**VARYING, "draws": {0: "sequences"}})
        self._buckets = Buckets(self._graph, decoder.device)

    def __call__(self, runs: Sequence[Run], lora: LoraBatch | None = None) -> Sequence[Outcome]:
        columns = self._inputs(runs)
        if len(columns["token_ids"]) > len(runs) or lora or not self._replays:
            logits, tokens = self._call(self._graph, columns, lora)
        else:
            logits, tokens = self._buckets.step(columns, self.pool.memory, [run.end for run in runs])
        outcomes = tokens[: len(runs)].tolist()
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
        return {**self.columns(runs), "draws": draws}

    def _call(self, graph: Any, columns: Columns, lora: LoraBatch | None) -> Any:
        moved = {name: column.to(self.decoder.device, non_blocking=True) for name, column in columns.items()}
        with knowing(*((moved[name], columns[name].tolist()) for name in ("seq_lens", "query_start_loc"))):
            return super()._call(graph, moved, lora)


def stepper_for(decoder: Decoder, pool: KVPool) -> Stepper:
    return (DeviceStepper if backend_for(decoder.device).replays else Stepper)(decoder, pool)


def load_before_sizing(decoder: Decoder) -> None:
    """Where a device says what is free, a pool is sized by that, once the weights have taken their share."""
    if backend_for(decoder.device).counts_free_memory:
        stepper_for(decoder, KVPool(decoder, layout_of(decoder).bytes_for(1))).plan()
