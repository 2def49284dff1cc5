"""Phi-3 and Phi-4."""

from atb_py.models.checkpoints.gguf.architectures.architecture import Architecture, Config, plain_rope

_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
}


class Phi3(Architecture):
    model_type = "phi3"
    names = _NAMES

    def attention(self) -> Config:
        window = self.keys.count("attention.sliding_window", 0)
        return super().attention() | {
            "sliding_window": window if 0 < window < self.keys.count("context_length") else None,
            "original_max_position_embeddings": self.trained_length(),
        }

    def rope(self) -> Config:
        rope = plain_rope(self.keys.number("rope.freq_base", 10000.0)) | self.partial_rope()
        if not self.tensors.named(r"rope_factors_(long|short)\.weight"):
            return rope
        self.keys.choice("rope.scaling.type", "longrope")
        pairs = self.keys.count("rope.dimension_count", self.head_size) // 2
        return rope | {
            "rope_type": "longrope",
            "original_max_position_embeddings": self.trained_length(),
            "factor": self.keys.count("context_length") / self.trained_length(),
            "attention_factor": float(self.keys.number("rope.scaling.attn_factor", 1)),
            "long_factor": self.tensors.take_factors("rope_factors_long.weight", pairs),
            "short_factor": self.tensors.take_factors("rope_factors_short.weight", pairs),
        }
