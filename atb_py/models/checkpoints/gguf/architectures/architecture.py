"""What most architectures share."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from atb_py.errors import AtbError
from atb_py.models.checkpoints.gguf.keys import Keys
from atb_py.models.checkpoints.gguf.tensors import FileTensors, in_halves
from atb_py.models.families.limits import MAX_COUNT
from atb_py.models.stored import Tensors

Config = dict[str, Any]

OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
DENSE = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
POST_NORM = {"post_attention_norm": "post_attention_layernorm"}
POST_NORMS = POST_NORM | {"post_ffw_norm": "post_feedforward_layernorm"}
EXPERTS = {
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
}


class Architecture:
    """A subclass names its tensors, reads its further keys in `config`, and undoes the converter in `restore`."""

    model_type: ClassVar[str]
    outer_names: ClassVar[Mapping[str, str]] = OUTER
    names: ClassVar[Mapping[str, str]] = DENSE

    def __init__(self, keys: Keys, tensors: FileTensors) -> None:
        self.keys, self.tensors = keys, tensors
        blocks = keys.count("block_count", most=MAX_COUNT)
        self.layers = blocks - keys.count("nextn_predict_layers", 0)  # those only draft further tokens
        keys.expect(self.layers > 0, "nextn_predict_layers", f"fewer than the {blocks} layers")
        tensors.drop_layers(range(self.layers, blocks))
        self.width, self.heads = keys.count("embedding_length"), keys.count("attention.head_count")
        self.head_size = keys.count("attention.key_length", self.width // self.heads or None, most=MAX_COUNT)

    def read(self) -> tuple[Config, Tensors]:
        config = self.config()
        self.keys.refuse_unread()
        self.restore()
        return config, self.tensors.renamed(self.outer_names, self.names, self.layers)

    def config(self) -> Config:
        """Biases, a tied head and the vocabulary's size are told by the tensors alone."""
        if "token_embd.weight" not in self.tensors:
            raise AtbError("has no tensor token_embd.weight")
        return {
            "model_type": self.model_type,
            "vocab_size": self.tensors["token_embd.weight"].shape[0],
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.keys.count("context_length"),
            "rms_norm_eps": self.keys.number("attention.layer_norm_rms_epsilon"),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "attention_bias": bool(self.tensors.named(r"attn_q\.bias")),
            **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # a family's own may be out of range
            **self.attention(),
            **self.mlp(),
            "rope_parameters": self.rope(),
        }

    def restore(self) -> None:
        self.tensors.join_experts(in_halves)

    def attention(self) -> Config:
        self.expect_head_size("attention.value_length", self.head_size)
        return {
            "head_dim": self.head_size,
            "num_key_value_heads": self.keys.count("attention.head_count_kv", self.heads),
        }

    def mlp(self) -> Config:
        return {"intermediate_size": self.keys.count("feed_forward_length")}

    def experts(self) -> Config:
        return {
            "num_experts": self.keys.count("expert_count"),
            "num_experts_per_tok": self.keys.count("expert_used_count"),
            "moe_intermediate_size": self.keys.count("expert_feed_forward_length"),
        }

    def rope(self) -> Config:
        self.expect_head_size("rope.dimension_count", self.head_size)
        return self.scaled_rope()

    def partial_rope(self) -> Config:
        rotated = self.keys.count("rope.dimension_count", self.head_size)
        self.keys.expect(rotated <= self.head_size, "rope.dimension_count", f"at most {self.head_size}")
        return {"partial_rotary_factor": self.share_of_head(rotated)}

    def share_of_head(self, size: int) -> float:
        """transformers multiplies it out again, and rounds down."""
        share = size / self.head_size
        return share if share * self.head_size >= size else math.nextafter(share, 1)

    def scaled_rope(self) -> Config:
        """As in llama.cpp, a factor with no type is linear."""
        keys = self.keys
        plain = plain_rope(keys.number("rope.freq_base", 10000.0))
        kind = keys.choice("rope.scaling.type", "linear", "none", "yarn")
        factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 0))
        yarn = {
            "original_max_position_embeddings": self.trained_length(),
            "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1.0),
        }
        if kind == "none" or not factor:
            return plain
        # The converter writes this for two keys of a config, of which transformers reads only one.
        key, usual = "rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(factor)
        keys.expect(math.isclose(keys.number(key, usual), usual, rel_tol=1e-6), key, f"YaRN's own, {usual:.6}")
        return plain | {"rope_type": kind, "factor": float(factor)} | (yarn if kind == "yarn" else {})

    def trained_length(self) -> int:
        return self.keys.count("rope.scaling.original_context_length", self.keys.count("context_length"))

    def windows(self, period: int, default: int | None = None) -> Config:
        """Unless the file says otherwise, the last layer of each period has none."""
        key, window = "attention.sliding_window_pattern", self.keys.count("attention.sliding_window", default)
        slides = self.keys.each(key, self.layers) or self.all_but_each(self.keys.count(key, period))
        types = ["sliding_attention" if window and own else "full_attention" for own in slides]
        return {"sliding_window": window or self.keys.count("context_length"), "layer_types": types}

    def two_ropes(self, full: Config, local_base: float) -> Config:
        """That of the layers with a window is never scaled."""
        local = plain_rope(self.keys.number("rope.freq_base_swa", local_base))
        return {"full_attention": full, "sliding_attention": local}

    def all_but_each(self, period: int) -> list[int]:
        return [(layer + 1) % period != 0 for layer in range(self.layers)]

    def expect_head_size(self, key: str, size: int) -> None:
        self.keys.expect(self.keys.count(key, size) == size, key, f"the head's size, {size}")


def plain_rope(base: float) -> Config:
    return {"rope_type": "default", "rope_theta": float(base)}
