"""Mistral: a llama without biases, whose layers may have a window."""

from atb_py.models.families.written.config import Count, LayerTypes, Length, ModelConfig


class Mistral(ModelConfig):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Length = 131072
    sliding_window: Length | None = 4096
    layer_types: LayerTypes = None

    def window(self, layer: int) -> int | None:
        return None if self.layer_types and self.layer_types[layer] == "full_attention" else self.sliding_window
