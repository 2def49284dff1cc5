"""A block of Flux, and the wait for a first result, against eager torch and Inductor."""

import copy
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

import atb_py as atb
from atb_py.bench.encoders.agreement import checked_error
from atb_py.bench.encoders.bert import BERT
from atb_py.bench.report import Row
from atb_py.bench.timing import best, interleave, timed
from atb_py.bench.turns import OURS
from atb_py.errors import AtbError, expect

_IMAGE, _TEXT, _HEADS, _HEAD = 1024, 512, 24, 128  # Flux.1 at 512 x 512
_MOST_ROUNDS = 3  # as a turn takes seconds

_FIRST_CALL_SCRIPT = """
import sys, time, torch, atb_py
from atb_py.bench.encoders.agreement import checked_error
from atb_py.bench.encoders.bert import Encoder
torch.set_num_threads(int(sys.argv[3]))
encoder, ids = Encoder(sys.argv[1]), torch.randint(1000, 20000, (1, 128))
truth, start = encoder(ids), time.perf_counter()
result = (atb_py.graph if sys.argv[2] == "atb-py" else torch.compile)(encoder)(ids)
print(time.perf_counter() - start)
checked_error(sys.argv[2], result, truth, "fp32")
"""


def torch_rows(only: str, rounds: int) -> Iterator[Row]:
    for name, measure in {"Flux block, 1024 + 512 tokens, fp32": _flux, "first call of BERT": _first_call}.items():
        if re.search(only, name, re.IGNORECASE):
            yield measure(name, min(rounds, _MOST_ROUNDS))


@torch.no_grad()
def _flux(name: str, rounds: int) -> Row:
    expect(find_spec("diffusers"), name, "diffusers (pip install 'atb-py[diffusers]')", "none")
    from diffusers.models.transformers.transformer_flux import FluxTransformerBlock

    torch.manual_seed(0)
    block, width = FluxTransformerBlock(_HEADS * _HEAD, _HEADS, _HEAD).eval(), _HEADS * _HEAD
    angles = torch.randn(_TEXT + _IMAGE, _HEAD // 2).repeat_interleave(2, 1)
    streams = torch.randn(1, _IMAGE, width), torch.randn(1, _TEXT, width)
    inputs = (*streams, torch.randn(1, width), (angles.cos(), angles.sin()))
    # Static shapes and frozen weights are Inductor's fastest setting.
    inductor = torch.compile(block, dynamic=False, options={"freezing": True})
    blocks: dict[str, Any] = {OURS: atb.accelerate(copy.deepcopy(block)), "eager": block, "Inductor": inductor}
    truth = torch.cat(block(*inputs), 1)
    errors = {who: checked_error(who, torch.cat(one(*inputs), 1), truth, "fp32") for who, one in blocks.items()}
    figures = interleave({who: partial(timed, partial(one, *inputs)) for who, one in blocks.items()}, rounds)
    ours = figures.pop(OURS)
    peer = best(figures, ours)
    return Row(name, ours, peer, figures[peer], peers=figures, errors=errors)


def _first_call(name: str, rounds: int) -> Row:
    ours, theirs = interleave({who: partial(_wait_for, who) for who in ("atb-py", "Inductor")}, rounds).values()
    return Row(name, ours, "Inductor, cold cache", theirs)


def _wait_for(engine: str) -> float:
    """In a new process, from a loaded model to its first result."""
    command = [sys.executable, "-c", _FIRST_CALL_SCRIPT, BERT, engine, str(torch.get_num_threads())]
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
    if run.returncode:
        raise AtbError(f"the first call of {engine} failed: {run.stderr[-500:].strip()}")
    return float(run.stdout.split()[-1])
