"""Qwen3's mixtures of experts."""

from typing import Annotated

from pydantic import Field, PositiveInt

from atb_py.models.families.limits import MAX_COUNT
from atb_py.models.families.qwen3 import Qwen3
from atb_py.models.families.written.config import Count, Mixture, Width


class Qwen3Moe(Qwen3):
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = None
    num_experts: Annotated[int, Field(ge=0, le=MAX_COUNT)] = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Width = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[int, ...] = ()

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def mixture(self, layer: int) -> Mixture | None:
        if not self.num_experts or (layer + 1) % self.decoder_sparse_step or layer in self.mlp_only_layers:
            return None
        names = ("mlp", "gate_proj", "up_proj", "down_proj")
        return Mixture(
            self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size, self.norm_topk_prob, names
        )
