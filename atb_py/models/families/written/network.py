"""The layers of the hand-written families, dense or sparse, in plain ops. The planner does the fusing."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import silu

from atb_py.graphs.tracing.traced import record
from atb_py.models.families.lora import LoraBatch
from atb_py.models.families.step import Step
from atb_py.models.families.written.config import Mixture
from atb_py.models.families.written.sharding import Shard
from atb_py.models.families.written.weights import EMBEDDING, HEAD
from atb_py.models.stored import order_name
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


class Layers:
    def __init__(self, shard: Shard, weights: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> None:
        self.config, self.ranks, self.weights, self.dtype = shard.config, shard.ranks, weights, dtype
        self.frequencies = self.config.rope.frequencies(self.config.head_size).repeat(2).to(device)
        self.embedding_rows = shard.embedding_rows().to(device) if self.ranks.size > 1 else None

    def body(self, step: Step) -> Tensor:
        x, lora = self._embed(step.batch.token_ids), step.lora
        tables = self._rope_tables(step.batch.positions)
        for i in range(self.config.num_hidden_layers):
            layer = f"model.layers.{i}"
            h = self._attention(self._norm(x, f"{layer}.input_layernorm"), i, step, tables)
            x = self._add_projection(x, h, f"{layer}.self_attn.o_proj", lora)
            h = self._norm(x, f"{layer}.post_attention_layernorm")
            if mixture := self.config.mixture(i):
                x = x + self._mixture(h, f"{layer}.mlp", mixture)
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

    def _attention(self, x: Tensor, layer: int, step: Step, tables: Sequence[Tensor]) -> Tensor:
        name, window = f"model.layers.{layer}.self_attn", self.config.window(layer)
        projected = self._project_in(x, [f"{name}.{p}_proj" for p in "qkv"], step.lora)
        q, k, v = (y.unflatten(1, (-1, self.config.head_size)) for y in projected)
        if self.config.qk_norm:
            q, k = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
        q, k = rope(q, k, *tables)
        keys, values = step.store(step.kv[layer], k, v, window)
        return step.attend(q, keys, values, window).flatten(1)

    def _mixture(self, x: Tensor, name: str, mixture: Mixture) -> Tensor:
        weights, experts = route(self._project(x, f"{name}.gate"), mixture.chosen, normalize=mixture.normalizes)
        inner = grouped_linear(x, self.weights[f"{name}.experts.gate_up_proj"], experts, swiglu=True)
        return self._total(grouped_linear(inner, self.weights[f"{name}.experts.down_proj"], experts, weights))

    def _rope_tables(self, positions: Tensor) -> list[Tensor]:
        angles = positions.unsqueeze(1).float() * self.frequencies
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
