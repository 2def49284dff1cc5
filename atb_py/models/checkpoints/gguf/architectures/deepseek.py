"""DeepSeek V2 and V3, and the GLMs, which have their experts: some shared, and the others chosen by groups."""

from atb_py.models.checkpoints.gguf.architectures.architecture import (
    DENSE,
    EXPERTS,
    POST_NORM,
    QK_NORMS,
    Architecture,
    Config,
)

_SOFTMAX, _SIGMOID = 1, 2
_NAMES = {
    **DENSE,
    **EXPERTS,
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
}


class _Grouped(Architecture):
    def mlp(self) -> Config:
        keys = self.keys
        return super().mlp() | {
            "first_k_dense_replace": keys.count("leading_dense_block_count", 0),
            "moe_intermediate_size": keys.count("expert_feed_forward_length"),
            "n_routed_experts": keys.count("expert_count"),
            "num_experts_per_tok": keys.count("expert_used_count"),
            "n_shared_experts": keys.count("expert_shared_count"),
            "n_group": keys.count("expert_group_count", 1),
            "topk_group": keys.count("expert_group_used_count", 1),
            "routed_scaling_factor": float(keys.number("expert_weights_scale", 1)),
            "norm_topk_prob": keys.choice("expert_weights_norm", False, True),
        }


class Glm4Moe(_Grouped):
    model_type = "glm4_moe"
    names = _NAMES | QK_NORMS | POST_NORM

    def config(self) -> Config:
        self.keys.choice("expert_gating_func", _SIGMOID)
        return super().config() | {"use_qk_norm": bool(self.tensors.named(r"attn_q_norm\.weight"))}

    def rope(self) -> Config:
        return self.scaled_rope() | self.partial_rope()


class Deepseek2(_Grouped):
    """Newer files hold the latent's two expansions apart, and just as our attention wants them."""

    model_type = "deepseek_v3"
    names = _NAMES | {
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
        "attn_k_b.weight": "self_attn.key_up",
        "attn_v_b.weight": "self_attn.value_up",
    }

    def config(self) -> Config:
        """V3's router has a bias, and gates by a sigmoid even where the file does not say so."""
        config = super().config()
        if self.tensors.named(r"exp_probs_b\.bias"):
            self.keys.choice("expert_gating_func", _SIGMOID)
            return config
        self.keys.choice("expert_gating_func", _SOFTMAX)
        self.keys.choice("expert_weights_norm", False)
        method = "group_limited_greedy" if config["n_group"] > 1 else "greedy"
        return config | {"model_type": "deepseek_v2", "topk_method": method}

    def attention(self) -> Config:
        """Where there are keys for a head's sizes, the plain ones describe the latent as one head."""
        keys, rotated = self.keys, self.keys.count("rope.dimension_count")
        keys.choice("attention.head_count_kv", 1, self.heads)
        plain = keys.count("attention.key_length_mla", self.head_size) - rotated
        keys.expect(plain > 0, "rope.dimension_count", "less than a head's size")
        return {
            "num_key_value_heads": self.heads,
            "q_lora_rank": keys.count("attention.q_lora_rank", 0) or None,
            "kv_lora_rank": keys.count("attention.kv_lora_rank"),
            "qk_nope_head_dim": plain,
            "qk_rope_head_dim": rotated,
            "v_head_dim": keys.count("attention.value_length_mla", keys.count("attention.value_length")),
        }

    def rope(self) -> Config:
        """The file has a tenth of mscale_all_dim. In DeepSeek's models, mscale equals that."""
        rope, scale = self.scaled_rope(), 10 * self.keys.number("rope.scaling.yarn_log_multiplier", 0)
        return rope | {"mscale": scale, "mscale_all_dim": scale} if scale and rope["rope_type"] == "yarn" else rope
