"""Qwen2 and Qwen2.5: a llama with biases on Q, K and V, whose last layers may have a window."""

from typing import Any

from pydantic import model_validator

from atb_py.models.families.written.config import Count, LayerTypes, Length, ModelConfig


class Qwen2(ModelConfig):
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Length = 32768
    use_sliding_window: bool = False
    sliding_window: Length | None = 4096
    max_window_layers: int = 28
    layer_types: LayerTypes = None

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_window(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """One that is not in use is often 0 or -1."""
        return fields if fields.get("use_sliding_window") else fields | {"sliding_window": None}

    def has_bias(self, projection: str) -> bool:
        return projection in ("q", "k", "v")

    def window(self, layer: int) -> int | None:
        slides = self.layer_types[layer] == "sliding_attention" if self.layer_types else layer >= self.max_window_layers
        return self.sliding_window if slides and self.use_sliding_window else None
