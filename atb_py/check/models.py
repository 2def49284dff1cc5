"""Small random models on a device: a prompt and some steps of decode, with and without device graphs."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from atb_py.check.interpreter import in_float64
from atb_py.check.run import Outcome, outcome_of
from atb_py.errors import AtbError
from atb_py.models.decoder import Decoder
from atb_py.models.families.choosing import WRITTEN
from atb_py.models.families.written.weights import weight_shapes
from atb_py.models.generation.batching import Run, columns_of, split
from atb_py.models.generation.chain import Chain
from atb_py.models.generation.kv_pool import KVPool, layout_of
from atb_py.models.generation.stepping import DeviceStepper
from atb_py.ops.sampling.choose import Draw

SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 64,
}
_PROMPTS, _STEPS = (30, 1, 7), 3  # the first goes on into a second block, and three sequences are padded to four
# Of the logits' norm. Rounding costs about a third of these, and a wrong step more than 1.
_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.04, "int8": 0.08}


def random_weights(config: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """For a family that is written here. bf16 holds them exactly."""
    random, weights = torch.Generator().manual_seed(0), {}
    for name, shape in weight_shapes(WRITTEN[config["model_type"]].parse(config, "config")).items():
        values = torch.randn(shape, generator=random)
        weights[name] = (1 + values / 8 if len(shape) == 1 else values / math.sqrt(shape[-1])).bfloat16().float()
    return weights


def run_models(device: torch.device) -> Iterator[Outcome]:
    """In 16 bits a token takes all of the experts, as rounding could swap two that nearly tie."""
    for form in _TOLERANCES:
        experts = {"num_experts": 4, "num_experts_per_tok": 2 if form == "float32" else 4, "moe_intermediate_size": 128}
        for kind, fields in (("dense", {"model_type": "llama"}), ("sparse", {"model_type": "qwen3_moe", **experts})):
            for way, replays in (("launched directly", False), ("captured", True)):
                measure = partial(_error, SIZES | fields, form, device, replays=replays)
                yield outcome_of(f"a {kind} model in {form}, {way}", measure)


def _error(config: Mapping[str, Any], form: str, device: torch.device, *, replays: bool) -> float:
    weights, (dtype, quantize) = random_weights(config), ("bfloat16", form) if form == "int8" else (form, None)
    decoder = Decoder(config, weights, device=device, dtype=dtype, quantize=quantize)
    pool = KVPool(decoder, len(_PROMPTS) * layout_of(decoder).bytes_for(config["max_position_embeddings"]))
    stepper, chains = DeviceStepper(decoder, pool, replays=replays), [Chain(list(range(n, 2 * n))) for n in _PROMPTS]
    for chain in chains:
        pool.lend(chain, pool.loan_for(chain, len(chain.tokens) + _STEPS))
    for _ in range(_STEPS + 1):
        runs = [Run.next_of(chain, len(chain.tokens)) for chain in chains]
        logits, tokens = np.stack(stepper(runs)), stepper([run._replace(draw=Draw()) for run in runs])
        if tokens != logits.argmax(1).tolist():
            raise AtbError(f"the device chose the tokens {tokens}, but the likeliest are {logits.argmax(1).tolist()}")
        for chain, token in zip(chains, logits.argmax(1).tolist(), strict=True):
            chain.cached, chain.tokens = len(chain.tokens), [*chain.tokens, token]
    truth = _truth(Decoder(config, weights, dtype="float32"), [chain.tokens[:-1] for chain in chains])
    share = float((torch.from_numpy(logits) - truth).norm() / truth.norm()) / _TOLERANCES[form]
    return share if math.isfinite(share) else math.inf


def _truth(decoder: Decoder, sequences: list[list[int]]) -> torch.Tensor:
    """The logits after each sequence, read at once by the references."""
    layout, rows = layout_of(decoder), []
    for tokens in sequences:
        batch, _ = split(columns_of([Run.example(layout, tokens)], scaled=False))
        kv = layout.zeros(len(tokens), decoder.device)
        rows.append(in_float64(decoder.step, batch, kv)[0][0])
    return torch.cat(rows)
