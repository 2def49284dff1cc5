"""Llama, and the many models that share its definition, such as SmolLM2."""

from atb_py.models.families.written.config import Length, ModelConfig


class Llama(ModelConfig):
    max_position_embeddings: Length = 2048
    attention_bias: bool = False
    mlp_bias: bool = False

    def has_bias(self, projection: str) -> bool:
        return self.mlp_bias if projection in ("gate", "up", "down") else self.attention_bias
