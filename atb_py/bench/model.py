"""A language model on the CPU, against llama.cpp and transformers."""

import math
import re
import time
from collections.abc import Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch

from atb_py.bench import floors
from atb_py.bench.llama_cpp import LlamaCpp
from atb_py.bench.report import Row
from atb_py.bench.timing import Trial, best, interleave, timed
from atb_py.errors import AtbError
from atb_py.models.checkpoints.files import find_folder
from atb_py.models.checkpoints.weights import EMBEDDING, HEAD, weight_shapes
from atb_py.models.llm import LLM

_PROMPT, _CHECKED_TOKENS = "one, two, three, four, five,", 6


class _Run(NamedTuple):
    name: str
    context: int
    tokens: int  # to decode for each sequence; with none, the prefill is timed
    sequences: int = 1
    int8: bool = False
    against_transformers: bool = False


_RUNS = (
    _Run("decode", 16, 64),
    _Run("decode at context 2048", 2048, 32),
    _Run("decode, 16 sequences", 16, 32, sequences=16),
    _Run("prefill 512", 512, 0),
    _Run("int8 decode", 16, 64, int8=True),
    _Run("int8 prefill 512", 512, 0, int8=True),
    _Run("decode, against transformers", 16, 32, against_transformers=True),
)


def model_rows(model: str, peers: Path, only: str, rounds: int) -> Iterator[Row]:
    """Gives the floor alone where a peer is not installed."""
    llama, reading, multiplying = LlamaCpp(peers, model), floors.reading(), floors.multiplying()

    @cache
    def load(int8: bool) -> LLM:
        llm = LLM(model, quantize="int8" if int8 else None)
        for weights in (["q8_0"] if int8 else ["f16", "bf16"]) if llama.available else ():
            _check_text(llm, f"llama.cpp {weights}", llama.complete(weights, _PROMPT, _CHECKED_TOKENS))
        return llm

    for run in (run for run in _RUNS if re.search(only, run.name, re.IGNORECASE)):
        llm, settings = load(run.int8), {}
        if run.against_transformers:
            if not find_spec("transformers"):
                continue
            settings = _transformers_trials(llm, model, run)
        elif llama.available:
            settings = llama.trials(int8=run.int8, sequences=run.sequences, context=run.context, tokens=run.tokens)
        peer = best(interleave(settings, 1 + rounds // 6)) if settings else ""
        ours = partial(_time_ours, llm, run)
        ours()
        floor, least = _floor(llm, run, reading, multiplying)
        figures = interleave({"ours": ours, "floor": least, **({peer: settings[peer]} if peer else {})}, rounds)
        yield Row(run.name, figures["ours"], peer, figures.get(peer), floor, figures["floor"], unit="token")


def _prompts(llm: LLM, run: _Run) -> list[list[int]]:
    random = torch.Generator().manual_seed(0)
    return torch.randint(llm._config.vocab_size, (run.sequences, run.context), generator=random).tolist()


def _time_ours(llm: LLM, run: _Run) -> float:
    """Through the whole loop, with its batching and its choice of tokens."""
    _, tokens = llm._start(_prompts(llm, run), {"max_new_tokens": run.tokens + 1, "ignore_eos": True})
    times = [time.perf_counter(), *(time.perf_counter() for _ in tokens)]
    if not run.tokens:
        return (times[-1] - times[0]) / run.context
    return (times[-1] - times[run.sequences]) / (run.tokens * run.sequences)


def _floor(llm: LLM, run: _Run, reading: Trial, multiplying: Trial) -> tuple[str, Trial]:
    """Whichever takes longer for one token: reading the weights and the cache, or the arithmetic."""
    config, kv = llm._config, llm.decoder.kv_spec
    sizes = {name: math.prod(shape) for name, shape in weight_shapes(config).items() if name != EMBEDDING}
    weights, length = sum(sizes.values()), run.context + run.tokens / 2 if run.tokens else run.context / 2
    attention = 4 * kv.layers * config.num_attention_heads * kv.head_dim * length
    # After the last layer's attention, a prompt's last token goes on alone.
    last = (HEAD, *(f"model.layers.{kv.layers - 1}.{part}" for part in ("mlp", "self_attn.o_proj")))
    spared = 0 if run.tokens else sum(size for name, size in sizes.items() if name.startswith(last))
    operations = 2 * (weights - spared) + attention
    weight_bytes = weights * (1 if run.int8 else kv.dtype.itemsize)
    size = weight_bytes / run.sequences + kv.bytes_per_token * length if run.tokens else weight_bytes / run.context
    if size * reading() > operations * multiplying():
        return "read bandwidth", lambda: size * reading()
    return "fp32 matrix rate", lambda: operations * multiplying()


def _check_text(llm: LLM, peer: str, theirs: str) -> None:
    [ours] = llm.generate([_PROMPT], max_new_tokens=_CHECKED_TOKENS)
    if theirs.strip() != (_PROMPT + ours.text).strip():
        raise AtbError(f"{peer} wrote {theirs!r} where we wrote {_PROMPT + ours.text!r}, so the times do not compare")


def _transformers_trials(llm: LLM, model: str, run: _Run) -> dict[str, Trial]:
    from transformers import AutoModelForCausalLM

    def trial(stock: Any) -> float:
        prompt = torch.tensor(_prompts(llm, run))
        short, long = (
            timed(partial(stock.generate, prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False))
            for count in (1, run.tokens + 1)
        )
        return (long - short) / run.tokens

    trials: dict[str, Trial] = {}
    for dtype in ("float32", "bfloat16", "float16"):
        stock: Any = AutoModelForCausalLM.from_pretrained(find_folder(model), dtype=dtype)
        prompt = torch.tensor([llm._token_ids(_PROMPT)])
        ids = stock.generate(prompt, max_new_tokens=_CHECKED_TOKENS, do_sample=False)
        _check_text(llm, f"transformers {dtype}", llm._text.decode(ids[0].tolist()))
        trials[f"transformers {dtype}"] = partial(trial, stock)
    return trials
