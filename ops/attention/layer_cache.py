"""ATB's contiguous KV cache, [layers, batch, length, heads * width]: the step before attention reads it."""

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
    """Gives a block table [batch, 1] for the layer, in a cache seen as [layers * batch, ...].

    q and the mask are taken for their shapes, so that lengths which attention would refuse write nothing.
    """

    inputs = ("q", "k", "v", "cache_k", "cache_v", "mask", "token_offset", "seq_len", "layer_id")
    optional = ("k", "v", "mask")
    kernel = LayerCacheTiling

    @property
    def name(self) -> str:
        return "LayerCache"

    def infer(self, *specs: Any) -> list[TensorSpec]:
        q, k, v, cache_k, cache_v, _, token_offset, seq_len, layer_id = specs
        batch = cache_k.shape[1]
        check.floats(k=k, v=v, cache_k=cache_k, cache_v=cache_v)
        check.indices(token_offset=token_offset, seq_len=seq_len, layer_id=layer_id)
        check.shape("token_offset", token_offset, batch)
        check.shape("seq_len", seq_len, batch)
        check.shape("layer_id", layer_id, 1)
        for name, new, cache in (("k", k, cache_k), ("v", v, cache_v)):
            if new:
                check.shape(name, new, q.shape[0], "heads", "width")
                check.shape(f"cache_{name}", cache, *cache.shape[:3], new.shape[1] * new.shape[2])
        return [TensorSpec((batch, 1), DType.INT64)]

    def reference(self, *tensors: Any) -> list[torch.Tensor]:
        _, k, v, cache_k, cache_v, _, token_offset, seq_len, layer_id = tensors
        layer, batch, token = int(layer_id), len(seq_len), 0
        for b, (end, count) in enumerate(zip(token_offset.tolist(), seq_len.tolist(), strict=True)):
            for new, cache in ((k, cache_k), (v, cache_v)):
                if new is not None:
                    cache[layer, b, end - count : end] = new[token : token + count].flatten(1)
            token += count
        return [torch.arange(layer * batch, (layer + 1) * batch, device=cache_k.device).unsqueeze(1)]

    def lower(self, emit: Lowering, *views: Any) -> None:
        q, k, v, cache_k, cache_v, mask, token_offset, seq_len, layer_id, table = views
        tokens, length = q.shape[0], cache_k.shape[2]
        k, v = (new and emit.rows(new, tokens, cache.shape[3]) for new, cache in ((k, cache_k), (v, cache_v)))
        emit.launch(
            LayerCacheTiling(
                k=k,
                v=v,
                cache_k=cache_k,
                cache_v=cache_v,
                token_offset=token_offset,
                seq_len=seq_len,
                layer_id=layer_id,
                table=table,
                tokens=tokens,
                most_queries=mask.shape[2] if mask else length,
                most_keys=min(mask.shape[3], length) if mask else length,
            )
        )


@dataclass(frozen=True)
class AppendToLayer(FindLayer):
    """Also writes each sequence's k and v there, so that they end at its token_offset."""

    writes = ("cache_k", "cache_v")
