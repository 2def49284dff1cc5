"""The decoder of the llama, mistral and qwen families, dense or sparse, in plain ops. The planner does the fusing."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import silu

from atb_py.errors import expect
from atb_py.graphs.tracing.traced import record
from atb_py.models.checkpoints.constants import order_name
from atb_py.models.checkpoints.sharding import Shard
from atb_py.models.checkpoints.weights import EMBEDDING, HEAD
from atb_py.models.families.lora import LoraBatch
from atb_py.ops.attention.paged_attention import paged_attention
from atb_py.ops.attention.reshape_and_cache import reshape_and_cache
from atb_py.ops.attention.rope import rope
from atb_py.ops.base.op import Op
from atb_py.ops.collectives.all_gather import AllGather
from atb_py.ops.collectives.all_reduce import AllReduce
from atb_py.ops.collectives.linear_parallel import LinearParallel
from atb_py.ops.experts.grouped_linear import grouped_linear
from atb_py.ops.experts.route import route
from atb_py.ops.linear.linear import linear
from atb_py.ops.movement.gather import gather
from atb_py.ops.norms.rms_norm import rms_norm


class Batch(NamedTuple):
    """One step's T tokens of B sequences, end to end, with prefill and decode mixed freely. int32 or int64."""

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    query_start_loc: Tensor  # [B + 1]: where each sequence's tokens begin, from 0 to T
    seq_lens: Tensor  # [B]: its length, the new tokens included
    block_table: Tensor  # [B, any width]: its blocks of the KV memory
    slots: Tensor  # [T]: block * block size + offset, where each token's K and V go; -1 for nowhere


# For each layer, K and V as [blocks, block size, KV heads, head size], with any strides but the last.
KVMemory = Sequence[Sequence[Tensor]]


class Network:
    def __init__(self, shard: Shard, weights: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> None:
        self.config, self.ranks, self.weights, self.dtype = shard.config, shard.ranks, weights, dtype
        self.frequencies = self.config.rope.frequencies(self.config.head_size).repeat(2).to(device)
        self.embedding_rows = shard.embedding_rows().to(device) if self.ranks.size > 1 else None

    def body(self, batch: Batch, kv: KVMemory, lora: LoraBatch | None = None) -> Tensor:
        layers = self.config.num_hidden_layers
        expect(len(kv) == layers, "kv", f"K and V for each of {layers} layers", len(kv))
        x = self._embed(batch.token_ids)
        tables = self._rope_tables(batch.positions)
        for i in range(layers):
            layer = f"model.layers.{i}"
            h = self._norm(x, f"{layer}.input_layernorm")
            h = self._attention(h, f"{layer}.self_attn", batch, kv[i], tables, self.config.window(i), lora)
            x = self._add_projection(x, h, f"{layer}.self_attn.o_proj", lora)
            h = self._norm(x, f"{layer}.post_attention_layernorm")
            if self.config.has_experts(i):
                x = x + self._mixture(h, f"{layer}.mlp")
            else:
                gate, up = self._project_in(h, [f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"], lora)
                x = self._add_projection(x, silu(gate) * up, f"{layer}.mlp.down_proj", lora)
        return x

    def final_norm(self, hidden: Tensor) -> Tensor:
        return self._norm(hidden, "model.norm")

    def head(self, hidden: Tensor) -> Tensor:
        logits = linear(self._ordered(self.final_norm(hidden), HEAD), self.weights[HEAD])
        if self.ranks.size == 1:
            return logits
        runs = _exchange(AllGather(self.ranks), logits[:, :-1])  # without the row of zeros
        return runs.transpose(0, 1).flatten(1)[:, : self.config.vocab_size]

    def _embed(self, token_ids: Tensor) -> Tensor:
        rows = token_ids if self.embedding_rows is None else gather(self.embedding_rows, token_ids)
        return self._total(gather(self.weights[EMBEDDING], rows).to(self.dtype))

    def _attention(
        self,
        x: Tensor,
        name: str,
        batch: Batch,
        cache: Sequence[Tensor],
        tables: Sequence[Tensor],
        window: int | None,
        lora: LoraBatch | None,
    ) -> Tensor:
        projected = self._project_in(x, [f"{name}.{p}_proj" for p in "qkv"], lora)
        q, k, v = (y.unflatten(1, (-1, self.config.head_size)) for y in projected)
        if self.config.qk_norm:
            q, k = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
        q, k = rope(q, k, *tables)
        keys, values = reshape_and_cache(k, v, cache[0], cache[1], batch.slots)
        attended = paged_attention(
            q,
            keys,
            values,
            batch.block_table,
            batch.seq_lens,
            query_start_loc=batch.query_start_loc,
            window=window,
        )
        return attended.flatten(1)

    def _mixture(self, x: Tensor, name: str) -> Tensor:
        logits = self._project(x, f"{name}.gate")
        weights, experts = route(logits, self.config.num_experts_per_tok, normalize=self.config.normalizes_routing)
        inner = grouped_linear(x, self.weights[f"{name}.experts.gate_up_proj"], experts, swiglu=True)
        return self._total(grouped_linear(inner, self.weights[f"{name}.experts.down_proj"], experts, weights))

    def _rope_tables(self, positions: Tensor) -> list[Tensor]:
        angles = positions.float().unsqueeze(1) * self.frequencies
        amplitude = self.config.rope.amplitude()
        return [table if amplitude == 1 else table * amplitude for table in (angles.cos(), angles.sin())]

    def _project(self, x: Tensor, name: str) -> Tensor:
        weight = f"{name}.weight"
        return linear(self._ordered(x, weight), self.weights[weight], self.weights.get(f"{name}.bias"))

    def _ordered(self, x: Tensor, weight: str) -> Tensor:
        """A matrix that was quantized in activation order has its columns sorted by group."""
        order = self.weights.get(order_name(weight))
        return x if order is None else gather(x, order, axis=1)

    def _project_in(self, x: Tensor, names: Sequence[str], lora: LoraBatch | None) -> list[Tensor]:
        projected = [self._project(x, name) for name in names]
        return lora.add(x, names, projected) if lora else projected

    def _add_projection(self, stream: Tensor, x: Tensor, name: str, lora: LoraBatch | None) -> Tensor:
        """Out of a block, onto the residual stream. Each rank has a part of x, and the bias goes on their sum."""
        if self.ranks.size == 1:
            stream = stream + self._project(x, name)
            return lora.add(x, [name], [stream])[0] if lora else stream
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        stream = stream + _exchange(LinearParallel(self.ranks), x, weight, bias)
        return stream + self._total(lora.change(x, name)) if lora and name in lora.layout.sizes else stream

    def _total(self, part: Tensor) -> Tensor:
        return part if self.ranks.size == 1 else _exchange(AllReduce(self.ranks), part)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        normed: Tensor = rms_norm(x, self.weights[f"{name}.weight"], self.config.rms_norm_eps)
        return normed


def _exchange(op: Op, *inputs: Any) -> Tensor:
    return cast(Tensor, record(op, *inputs)[0])
