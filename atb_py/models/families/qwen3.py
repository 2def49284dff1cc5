"""Qwen3: a qwen2 with a norm on each head of Q and K, and mostly without biases."""

from typing import ClassVar

from atb_py.models.families.qwen2 import Qwen2
from atb_py.models.families.written.config import Count


class Qwen3(Qwen2):
    qk_norm: ClassVar[bool] = True

    head_dim: Count | None = 128
    attention_bias: bool = False

    def has_bias(self, projection: str) -> bool:
        return self.attention_bias and projection in ("q", "k", "v", "o")
