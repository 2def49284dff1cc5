"""ATB's contiguous KV cache, [layers, batch, length, heads * width]: the step before attention reads it."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op
from atb_py.tiling.attention.layer_cache import LayerCacheTiling
from atb_py.tiling.base.spec import DType, TensorSpec


@dataclass(frozen=True)
class FindLayer(Op):
    """Gives a block table [batch, 1] for the layer, in a cache seen as [layers * batch, ...], and a ring's lengths.

    q and the mask are taken for their shapes, so that lengths which attention would refuse write nothing.
    """

    inputs = ("q", "k", "v", "cache_k", "cache_v", "mask", "token_offset", "seq_len", "layer_id", "batch_run_status")
    optional = ("k", "v", "cache_v", "mask", "layer_id", "batch_run_status")
    kernel = LayerCacheTiling

    ring: int = 0  # unless 0, position p lies in row p % ring
    mask_by_position: bool = False

    @property
    def name(self) -> str:
        return "LayerCache"

    @property
    def output_count(self) -> int:
        return 2 if self.ring else 1

    def infer(self, *specs: Any) -> list[TensorSpec]:
        q, k, v, cache_k, cache_v, _, token_offset, seq_len, layer_id, running = specs
        batch = cache_k.shape[1]
        for name, spec in (("token_offset", token_offset), ("seq_len", seq_len), ("batch_run_status", running)):
            check.indices(**{name: spec})
            check.shape(name, spec, batch)
        check.indices(layer_id=layer_id)
        check.shape("layer_id", layer_id, 1)
        for name, new, cache in (("k", k, cache_k), ("v", v, cache_v)):
            if new:
                check.holds(f"cache_{name}", cache, new)
                check.shape(name, new, q.shape[0], "heads", "width")
                check.shape(f"cache_{name}", cache, *cache.shape[:3], new.shape[1] * new.shape[2])
        return [TensorSpec((batch, 1), DType.INT64), TensorSpec((batch,), DType.INT64)][: self.output_count]

    def reference(self, *tensors: Any) -> list[torch.Tensor]:
        _, k, v, cache_k, cache_v, _, token_offset, seq_len, layer_id, running = tensors
        layer, batch, token = 0 if layer_id is None else int(layer_id), len(seq_len), 0
        for b, (end, count) in enumerate(zip(token_offset.tolist(), seq_len.tolist(), strict=True)):
            first = (end - count) % self.ring if self.ring else end - count
            for new, cache in ((k, cache_k), (v, cache_v)):
                if new is not None and (running is None or running[b]):
                    cache[layer, b, first : first + count] = new[token : token + count].flatten(1)
            token += count
        table = torch.arange(layer * batch, (layer + 1) * batch, device=cache_k.device).unsqueeze(1)
        return [table, token_offset.long().clamp(max=self.ring)][: self.output_count]

    def lower(self, emit: Lowering, *views: Any) -> None:
        q, k, v, cache_k, cache_v, mask, token_offset, seq_len, layer_id, running, table, *key_counts = views
        tokens, length = math.prod(q.shape[:-2]), cache_k.shape[2]
        k, v = (new and emit.rows(new, tokens, cache.shape[3]) for new, cache in ((k, cache_k), (v, cache_v)))
        most_queries, *most_keys = mask.shape[2:] if mask else (tokens, length)
        emit.launch(
            LayerCacheTiling(
                k=k,
                v=v,
                cache_k=cache_k,
                cache_v=cache_v,
                token_offset=token_offset,
                seq_len=seq_len,
                layer_id=layer_id,
                running=running,
                table=table,
                key_counts=key_counts[0] if self.ring else None,
                ring=self.ring,
                tokens=tokens,
                most_queries=most_queries,
                most_keys=min(length, *most_keys, *[most_queries] * self.mask_by_position),
            )
        )


@dataclass(frozen=True)
class AppendToLayer(FindLayer):
    """Also writes each sequence's k and v there, so that they end at its token_offset."""

    writes = ("cache_k", "cache_v")
