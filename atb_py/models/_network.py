"""The decoder of the llama, mistral and qwen families, dense or sparse, in plain ops. The planner does the fusing."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from atb_py.functional._attention import paged_attention, reshape_and_cache, rope
from atb_py.functional._experts import grouped_linear, route
from atb_py.functional._layers import linear, rms_norm
from atb_py.functional._shapes import gather
from atb_py.models._config import ModelConfig
from atb_py.models._weights import EMBEDDING, HEAD


class Batch(NamedTuple):
    """One step's T tokens of B sequences, packed, with prefill and decode mixed freely. int32 or int64."""

    token_ids: Tensor  # [T]
    positions: Tensor  # [T]
    query_start_loc: Tensor  # [B + 1]: where each sequence's tokens begin, from 0 to T
    seq_lens: Tensor  # [B]: its length, the new tokens included
    block_table: Tensor  # [B, any width]: its blocks of the KV memory
    slots: Tensor  # [T]: block * block size + offset, where each token's K and V go; -1 for nowhere


# For each layer, K and V as [blocks, block size, KV heads, head size], with any strides but the last.
KVMemory = Sequence[Sequence[Tensor]]


class Network:
    def __init__(
        self, config: ModelConfig, weights: Mapping[str, Any], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.config, self.weights, self.dtype = config, weights, dtype
        self.frequencies = config.rope.frequencies(config.head_size).repeat(2).to(device)

    def body(self, batch: Batch, kv: KVMemory) -> Tensor:
        x = gather(self.weights[EMBEDDING], batch.token_ids).to(self.dtype)
        tables = self._rope_tables(batch.positions)
        for i in range(self.config.num_hidden_layers):
            layer = f"model.layers.{i}"
            h = self._norm(x, f"{layer}.input_layernorm")
            x = x + self._attention(h, f"{layer}.self_attn", batch, kv[i], tables, self.config.window(i))
            h = self._norm(x, f"{layer}.post_attention_layernorm")
            x = x + (self._mixture if self.config.has_experts(i) else self._mlp)(h, f"{layer}.mlp")
        return x

    def head(self, hidden: Tensor) -> Tensor:
        return linear(self._norm(hidden, "model.norm"), self.weights[HEAD])

    def _attention(
        self,
        x: Tensor,
        name: str,
        batch: Batch,
        cache: Sequence[Tensor],
        tables: Sequence[Tensor],
        window: int | None,
    ) -> Tensor:
        q, k, v = (self._project(x, f"{name}.{p}_proj").unflatten(1, (-1, self.config.head_size)) for p in "qkv")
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
        return self._project(attended.flatten(1), f"{name}.o_proj")

    def _mlp(self, x: Tensor, name: str) -> Tensor:
        gate, up = self._project(x, f"{name}.gate_proj"), self._project(x, f"{name}.up_proj")
        return self._project(silu(gate) * up, f"{name}.down_proj")

    def _mixture(self, x: Tensor, name: str) -> Tensor:
        logits = self._project(x, f"{name}.gate")
        weights, experts = route(logits, self.config.num_experts_per_tok, normalize=self.config.normalizes_routing)
        inner = grouped_linear(x, self.weights[f"{name}.experts.gate_up_proj"], experts, swiglu=True)
        return grouped_linear(inner, self.weights[f"{name}.experts.down_proj"], experts, weights)

    def _rope_tables(self, positions: Tensor) -> list[Tensor]:
        angles = positions.float().unsqueeze(1) * self.frequencies
        amplitude = self.config.rope.amplitude()
        return [table if amplitude == 1 else table * amplitude for table in (angles.cos(), angles.sin())]

    def _project(self, x: Tensor, name: str) -> Tensor:
        return linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        normed: Tensor = rms_norm(x, self.weights[f"{name}.weight"], self.config.rms_norm_eps)
        return normed
