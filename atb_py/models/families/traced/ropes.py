"""Ropes whose frequencies depend on the sequence's length. transformers takes the longest of a batch."""

import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from atb_py.errors import expect
from atb_py.models.families.definition import RopeLimit
from atb_py.models.families.limits import MAX_LENGTH

_UNSTATED = 4096  # tokens


class Stretched(NamedTuple):
    buffer: str  # the name of the frequencies within the model
    limit: RopeLimit
    short: Tensor
    long: Tensor  # past the limit; for a dynamic rope, at it
    factor: float

    def frequencies(self, lengths: Tensor) -> Tensor:
        """[T, 1, pairs], for lengths [T]."""
        lengths = lengths.float().view(-1, 1, 1)
        short, long = self.short.to(lengths.device), self.long.to(lengths.device)
        if not self.limit.switches:
            # The base grows by this to the power of n / (n - 1), for n pairs.
            growth = (lengths * (self.factor / self.limit.length) - (self.factor - 1)).clamp(min=1)
            long = long * (growth.log() * -torch.linspace(0, 1, len(long), device=lengths.device)).exp()
        return torch.where(lengths > self.limit.length, long, short)


def take_over(model: torch.nn.Module) -> list[Stretched]:
    """Keeps those modules from changing their frequencies themselves."""
    return [rope for name, module in model.named_modules() for rope in _stretched(name, module)]


def _stretched(name: str, module: Any) -> Iterator[Stretched]:
    kinds = getattr(module, "rope_type", None)
    for layer_type, kind in list(kinds.items()) if isinstance(kinds, dict) else [(None, kinds)]:
        if kind not in ("dynamic", "longrope"):
            continue
        config, buffer = module.config, f"{layer_type}_inv_freq" if layer_type else "inv_freq"
        given = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        switches = kind == "longrope"
        length = given["original_max_position_embeddings"] if switches else config.max_position_embeddings
        long, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length + switches, layer_type=layer_type)
        module.rope_type = module.rope_type | {layer_type: "default"} if layer_type else "default"
        factor = 1 if switches else given["factor"]
        yield Stretched(f"{name}.{buffer}", RopeLimit(length, switches), getattr(module, buffer), long, factor)


def context_length(config: Any) -> int:
    """A scaled rope may serve more positions than max_position_embeddings says."""
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", _UNSTATED)
    expect(
        isinstance(stated, int) and stated > 0, "max_position_embeddings", "an integer above 0", reprlib.repr(stated)
    )
    given = getattr(config, "rope_parameters", None) or {}
    lengths = [stated]
    for rope in [given, *(one for one in given.values() if isinstance(one, dict))]:
        if (kind := rope.get("rope_type")) in ("yarn", "dynamic"):
            trained = stated if kind == "dynamic" else rope.get("original_max_position_embeddings")
            lengths.append(min((trained or 0) * (rope.get("factor") or 0), MAX_LENGTH))
    return int(max(lengths))
