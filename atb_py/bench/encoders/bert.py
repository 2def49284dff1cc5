"""BERT models as transformers defines them, against ONNX Runtime and OpenVINO."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModel

import atb_py as atb
from atb_py.bench.encoders.agreement import checked_error
from atb_py.bench.encoders.settings import settings
from atb_py.bench.engines import Worker
from atb_py.bench.peers.setting import Setting
from atb_py.bench.report import Row
from atb_py.bench.selection import Wanted
from atb_py.bench.timing import best, interleave
from atb_py.bench.turns import OURS
from atb_py.bench.workers.encoding import turn
from atb_py.errors import AtbError
from atb_py.graphs.torch_graph import Choices

MINILM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "bert-base-uncased"

_TURN_SECONDS = 0.3
_CHOICES: dict[str, Choices] = {
    "fp32": {"strict": True},
    "bf16": {"strict": True, "precision": "fast"},
    "int8": {"strict": True, "precision": "fast", "quantize": "int8"},
}


class Work(NamedTuple):
    name: str
    model: str
    batch: int
    tokens: int
    shortest: int | None = None  # of padded sentences, whose mean embeddings are then the result

    def inputs(self) -> dict[str, torch.Tensor]:
        generator = torch.Generator().manual_seed(1234)
        ids = torch.randint(1000, 20000, (self.batch, self.tokens), generator=generator)
        if self.shortest is None:
            return {"input_ids": ids}
        lengths = torch.linspace(self.shortest, self.tokens, self.batch).round()
        mask = (torch.arange(self.tokens) < lengths[torch.randperm(self.batch, generator=generator), None]).long()
        return {"input_ids": ids * mask, "attention_mask": mask}


WORKS = (
    Work("MiniLM 32 x 128", MINILM, 32, 128),
    Work("MiniLM 1 x 16", MINILM, 1, 16),
    Work("BERT 1 x 128", BERT, 1, 128),
    Work("MiniLM, 32 sentences of 8 to 128", MINILM, 32, 128, shortest=8),
)


class Encoder(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None) -> Any:
        hidden = self.model(input_ids, attention_mask).last_hidden_state
        if attention_mask is None:
            return hidden
        weights = attention_mask.unsqueeze(-1).float()
        return (hidden * weights).sum(1) / weights.sum(1)


def bert_rows(peers: Path, only: str, rounds: int, wanted: Wanted) -> Iterator[Row]:
    for work in WORKS:
        names = {precision: f"{work.name}, {precision}" for precision in _CHOICES}
        chosen = {precision: name for precision, name in names.items() if re.search(only, name, re.IGNORECASE)}
        encoder = Encoder(work.model) if chosen else None
        for precision, name in chosen.items():
            installed = settings(peers, work.model, "pooled" if work.shortest else "hidden", precision)
            entrants = [setting for setting in installed if wanted(name, setting.name)]
            yield measure(name, encoder, work.inputs(), precision, entrants, rounds)


def measure(
    name: str, encoder: Any, inputs: dict[str, torch.Tensor], precision: str, entrants: Sequence[Setting], rounds: int
) -> Row:
    truth, ours = encoder(**inputs), partial(atb.graph(encoder, **_CHOICES[precision]), **inputs)
    errors, left_out = {OURS: checked_error("atb-py", ours(), truth, precision)}, []
    turns = {OURS: partial(turn, ours)}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        files = folder / "inputs.npz", folder / "output.npy"
        np.savez(files[0], allow_pickle=False, **{key: x.numpy() for key, x in inputs.items()})
        for setting in entrants:
            worker = stack.enter_context(closing(Worker(setting._replace(arguments=(*files, *setting.arguments)))))
            try:
                worker.ask(1)
                errors[setting.name] = checked_error(setting.name, torch.tensor(np.load(files[1])), truth, precision)
                turns[setting.name] = partial(_turn_of, worker)
            except AtbError as error:
                left_out.append(f"{name}: {error}")
        calls = max(round(_TURN_SECONDS / fmean(one(1) for one in turns.values())), 1)
        figures = interleave({who: partial(one, calls) for who, one in turns.items()}, rounds)

    timed = [setting for setting in entrants if setting.name in figures]
    rivals = [{s.name: figures[s.name] for s in timed if s.engine == setting.engine} for setting in timed]
    bests = {winner: figures[winner] for winner in (best(group, figures[OURS]) for group in rivals)}
    peer = best(bests, figures[OURS]) if bests else ""
    return Row(name, figures[OURS], peer, bests.get(peer), peers=bests, left_out=tuple(left_out), errors=errors)


def _turn_of(worker: Worker, calls: int) -> float:
    return worker.ask(calls).seconds
