"""Decode on a GPU, against transformers with a static cache. Nothing is downloaded."""

import re
import time
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from atb_py.bench.cuda_timing import BEYOND_CACHES, graphed
from atb_py.bench.report import Row
from atb_py.bench.timing import Trial, best, interleave
from atb_py.errors import AtbError, expect
from atb_py.models.decoder import Decoder
from atb_py.models.families.written.weights import EMBEDDING
from atb_py.models.generation.batching import Run
from atb_py.models.generation.chain import Chain
from atb_py.models.generation.kv_pool import KVPool, layout_of
from atb_py.models.generation.stepping import stepper_for
from atb_py.ops.sampling.choose import Draw

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}

_CONTEXT, _NEW_TOKENS = 128, 64
_LOGITS_ERROR = 0.1  # of their norm: two bf16 runs differ by a few hundredths, and a wrong model by more than 1


def decode_rows(device: torch.device, config: Mapping[str, Any], only: str, rounds: int) -> Iterator[Row]:
    """Greedy decode on random bf16 weights. Both sides bring each token to the host, as a server must."""
    expect(find_spec("transformers"), "atb bench model", "transformers, as the peer", "none installed")
    import transformers

    torch.manual_seed(0)
    with torch.device(device):
        stock: Any = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
        ).eval()
    weights = stock.state_dict()
    decoder = Decoder(config, weights, device=device)
    data = torch.ones(BEYOND_CACHES, device=device)
    readers = (graphed(data.sum), graphed(data.max), graphed(data.clone))
    for sequences in (1, 16):
        name = f"decode, {config['num_hidden_layers']} layers, batch {sequences}"
        if not re.search(only, name, re.IGNORECASE):
            continue
        prompts = torch.randint(config["vocab_size"], (sequences, _CONTEXT))
        contenders = {"ours": _Ours(decoder, prompts), **_peers(stock, prompts.to(device))}
        _check_logits(contenders, prompts[:, 0])
        size = sum(w.nbytes for key, w in weights.items() if key != EMBEDDING) / sequences
        size += decoder.kv_spec.bytes_per_token * (_CONTEXT + _NEW_TOKENS / 2)

        def floor(size: float = size) -> float:
            return size / data.nbytes * min(readers[0](), readers[1](), readers[2]() / 2)

        trials: dict[str, Trial] = {key: partial(_time_decode, one, prompts[:, 0]) for key, one in contenders.items()}
        figures = interleave({**trials, "floor": floor}, rounds)
        peer = best({key: figures[key] for key in contenders if key != "ours"})
        yield Row(name, figures["ours"], peer, figures[peer], "memory bandwidth", figures["floor"], unit="token")


class _Ours:
    def __init__(self, decoder: Decoder, prompts: torch.Tensor) -> None:
        length = _CONTEXT + _NEW_TOKENS
        pool = KVPool(decoder, len(prompts) * layout_of(decoder).bytes_for(length), reuse=False)
        self._step, self._requests = stepper_for(decoder, pool), []
        for prompt in prompts.tolist():
            self._requests.append(request := Chain(prompt))
            pool.lend(request, pool.loan_for(request, length))

    def prefill(self) -> None:
        for request in self._requests:
            del request.tokens[_CONTEXT:]
            request.cached = 0
        self._advance([], Draw())

    def decode(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.stack(self._advance(tokens.tolist(), None)))

    def choose(self, tokens: torch.Tensor) -> torch.Tensor:
        outcomes = self._advance(tokens.tolist(), Draw())
        return torch.tensor([outcome if isinstance(outcome, int) else outcome.argmax() for outcome in outcomes])

    def _advance(self, tokens: list[int], draw: Draw | None) -> list[Any]:
        for request, token in zip(self._requests, tokens, strict=False):
            request.tokens.append(token)
        outcomes = self._step([Run.next_of(request, _CONTEXT)._replace(draw=draw) for request in self._requests])
        for request in self._requests:
            request.cached = len(request.tokens)
        return list(outcomes)


class _Transformers:
    def __init__(self, model: Any, forward: Any, prompts: torch.Tensor) -> None:
        from transformers import StaticCache

        self._model, self._forward, self._prompts = model, forward, prompts
        self._cache = StaticCache(config=model.config, max_cache_len=_CONTEXT + _NEW_TOKENS)

    @torch.no_grad()
    def prefill(self) -> None:
        self._cache.reset()
        self._model(self._prompts, cache=self._cache, logits_to_keep=1)
        self._position = torch.full_like(self._prompts[:, :1], _CONTEXT)

    @torch.no_grad()
    def decode(self, tokens: torch.Tensor) -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        tokens = tokens[:, None].to(self._prompts.device).contiguous()
        logits: torch.Tensor = self._forward(tokens, position_ids=self._position, cache=self._cache).logits
        self._position = self._position + 1
        return logits[:, -1]

    def choose(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.decode(tokens).argmax(-1).cpu()


def _peers(model: Any, prompts: torch.Tensor) -> dict[str, Any]:
    torch.compiler.reset()
    compiled = torch.compile(model.forward, mode="reduce-overhead", dynamic=False)
    return {
        "transformers, static cache, eager": _Transformers(model, model, prompts),
        "transformers, static cache, compile": _Transformers(model, compiled, prompts),
    }


def _check_logits(contenders: Mapping[str, Any], tokens: torch.Tensor) -> None:
    """Over enough steps that both sides have captured their graphs, which also warms them up."""
    logits = {}
    for name, contender in contenders.items():
        contender.prefill()
        logits[name] = torch.stack([contender.decode(tokens).float().cpu() for _ in range(4)])
    for name, theirs in logits.items():
        if not (share := (theirs - logits["ours"]).norm() / theirs.norm()) < _LOGITS_ERROR:
            raise AtbError(f"the logits of {name} differ from ours by {share:.0%}, so the times do not compare")


def _time_decode(contender: Any, tokens: torch.Tensor) -> float:
    contender.prefill()
    tokens = contender.choose(tokens)  # which also waits for the prefill
    start = time.perf_counter()
    for _ in range(_NEW_TOKENS - 1):
        tokens = contender.choose(tokens)
    return (time.perf_counter() - start) / ((_NEW_TOKENS - 1) * len(tokens))
