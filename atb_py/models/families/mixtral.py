"""Mixtral: a mistral in which every MLP is a mixture of experts."""

from typing import ClassVar

from atb_py.models.families.written.config import Count, Epsilon, Length, Mixture, ModelConfig


class Mixtral(ModelConfig):
    default_theta: ClassVar[float] = 1e6

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Length = 131072
    rms_norm_eps: Epsilon = 1e-5
    sliding_window: Length | None = None
    num_experts: Count = 8
    num_experts_per_tok: Count = 2

    def window(self, layer: int) -> int | None:
        return self.sliding_window

    def mixture(self, layer: int) -> Mixture | None:
        names = ("block_sparse_moe", "w1", "w3", "w2")
        return Mixture(self.num_experts, self.num_experts_per_tok, self.intermediate_size, True, names)
