"""The Gemmas. Their files leave out much that is the same in all of Google's models of a generation."""

from typing import ClassVar

from atb_py.errors import expect
from atb_py.models.checkpoints.gguf.architectures.architecture import (
    DENSE,
    OUTER,
    POST_NORMS,
    QK_NORMS,
    Architecture,
    Config,
    plain_rope,
)
from atb_py.models.checkpoints.gguf.tensors import less_one

_NAMES = DENSE | POST_NORMS | {"ffn_norm": "pre_feedforward_layernorm"}
_LOCAL_BASE = 10000.0


class _Shifted(Architecture):
    """With norms that scale by 1 + weight."""

    largest: ClassVar[int]  # the width of the model of 27B, which alone does not scale its queries by the head's size

    def attention(self) -> Config:
        scalar = self.width // self.heads if self.width == self.largest else self.head_size
        return super().attention() | {"query_pre_attn_scalar": scalar}

    def restore(self) -> None:
        self.tensors.change(r"\w+_norm\.weight", less_one)


class Gemma2(_Shifted):
    model_type = "gemma2"
    names = _NAMES
    largest = 4608

    def config(self) -> Config:
        caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
        caps = {key: float(self.keys.number(key, usual)) for key, usual in caps.items()}
        return super().config() | self.windows(2, 4096) | caps


class Gemma3(_Shifted):
    model_type = "gemma3_text"
    names = _NAMES | QK_NORMS
    largest = 5376

    def config(self) -> Config:
        return super().config() | self.windows(6, 0) | _final_cap(self)

    def rope(self) -> Config:
        return self.two_ropes(super().rope(), _LOCAL_BASE)


class Gemma4(Architecture):
    """The plain keys describe the layers without a window, which have wider heads, and may have fewer."""

    model_type = "gemma4_text"
    outer_names = OUTER | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    names = _NAMES | {
        **QK_NORMS,
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "ffn_gate_up_exps.weight": "experts.gate_up_proj",
        "ffn_down_exps.weight": "experts.down_proj",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    }

    def config(self) -> Config:
        config, inputs = super().config(), self.keys.count("embedding_length_per_layer_input", 0)
        per_layer = {"hidden_size_per_layer_input": inputs, "vocab_size_per_layer_input": config["vocab_size"]}
        return config | per_layer | _final_cap(self)

    def attention(self) -> Config:
        keys, windows, local_size = self.keys, self.windows(6), self.keys.count("attention.key_length_swa")
        slides = [kind == "sliding_attention" for kind in windows["layer_types"]]
        keys.expect(any(slides) and not slides[-1], "attention.sliding_window_pattern", "some, but not the last")
        self.expect_head_size("attention.value_length", self.head_size)
        self.expect_head_size("attention.value_length_swa", local_size)
        self.expect_head_size("rope.dimension_count_swa", local_size)
        full_heads, local_heads = self._two_counts("attention.head_count_kv", slides)
        values_are_keys = f"blk.{slides.index(False)}.attn_v.weight" not in self.tensors
        keys.expect(
            values_are_keys or full_heads == local_heads, "attention.head_count_kv", "one number for all layers"
        )
        return windows | {
            "head_dim": local_size,
            "global_head_dim": self.head_size,
            "num_key_value_heads": local_heads,
            "num_global_key_value_heads": full_heads,
            "attention_k_eq_v": values_are_keys,
            "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0),
        }

    def mlp(self) -> Config:
        owners = self.layers - self.keys.count("attention.shared_kv_layers", 0)
        width, later = self._two_counts("feed_forward_length", [layer >= owners for layer in range(self.layers)])
        self.keys.expect(later in (width, 2 * width), "feed_forward_length", "one width, or twice that with shared KV")
        dense = {"intermediate_size": width, "use_double_wide_mlp": later != width}
        if not self.tensors.named(r"ffn_gate_inp\.weight"):
            self.keys.ignore("expert_count", "expert_used_count", "expert_feed_forward_length")
            return dense
        experts = self.experts()
        chosen = experts.pop("num_experts_per_tok")
        return dense | experts | {"enable_moe_block": True, "top_k_experts": chosen}

    def rope(self) -> Config:
        """The file stops the slower pairs by dividing their frequencies by 1e30."""
        self.expect_head_size("rope.dimension_count", self.head_size)
        divisors = self.tensors.take_factors("rope_freqs.weight", self.head_size // 2)
        turning = divisors.count(1)
        expect(all(divisor > 1e20 for divisor in divisors[turning:]), "rope_freqs.weight", "ones, then 1e30", "others")
        share = {"rope_type": "proportional", "partial_rotary_factor": self.share_of_head(2 * turning)}
        return self.two_ropes(plain_rope(self.keys.number("rope.freq_base")) | share, _LOCAL_BASE)

    def _two_counts(self, key: str, marked: list[bool]) -> tuple[int, int]:
        """That of the layers that are not marked, and that of the others."""
        counts = self.keys.each(key, self.layers) or [self.keys.count(key)] * self.layers
        found = dict(zip(marked, counts, strict=True))
        self.keys.expect(counts == [found[mark] for mark in marked], key, "one number for each kind of layer")
        return found.get(False, counts[0]), found.get(True, counts[0])


def _final_cap(model: Architecture) -> Config:
    return {"final_logit_softcapping": float(model.keys.number("final_logit_softcapping", 0)) or None}
