"""llama, and those that llama.cpp converts as one: the rows of their Q and K are permuted."""

from functools import partial

from atb_py.models.checkpoints.gguf.architectures.architecture import DENSE, EXPERTS, Architecture, Config
from atb_py.models.checkpoints.gguf.tensors import unpermuted


class _Permuted(Architecture):
    def mlp(self) -> Config:
        return super().mlp() | {"mlp_bias": bool(self.tensors.named(r"ffn_up\.bias"))}

    def restore(self) -> None:
        super().restore()
        self.tensors.change(r"attn_[qk]\.(weight|bias)", partial(unpermuted, head_size=self.head_size))


class Llama(_Permuted):
    """llama.cpp counts mistral and mixtral as llama."""

    model_type = "llama"
    names = DENSE | EXPERTS

    def config(self) -> Config:
        config = super().config() | {"sliding_window": self.keys.count("attention.sliding_window", 0) or None}
        if experts := self.keys.count("expert_count", 0):
            chosen = self.keys.count("expert_used_count")
            self.keys.ignore("expert_feed_forward_length")  # the tensors' shapes are checked
            return config | {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": chosen}
        return config | {"model_type": "mistral"} if config["sliding_window"] else config

    def rope(self) -> Config:
        if "rope_freqs.weight" not in self.tensors:
            return super().rope()
        return super().rope() | {"divisors": self.tensors.take_factors("rope_freqs.weight", self.head_size // 2)}


class Mistral3(_Permuted):
    """Ministral 3 scales its queries by their position. Mistral Small 3 does not, and is a mistral."""

    model_type = "mistral"

    def config(self) -> Config:
        config: Config = super().config() | {"sliding_window": None}
        rope = config["rope_parameters"]
        if damping := self.keys.number("rope.scaling.yarn_log_multiplier", 0):
            rope |= {"mscale": 1.0, "mscale_all_dim": damping}
        if beta := self.keys.number("attention.temperature_scale", 0):
            rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": self.trained_length()}
            config["model_type"] = "ministral3"
        return config


class SmolLm3(_Permuted):
    model_type = "smollm3"

    def config(self) -> Config:
        return super().config() | {"no_rope_layer_interval": 4}


class Granite(_Permuted):
    model_type = "granite"

    def config(self) -> Config:
        keys = self.keys
        keys.choice("rope.scaling.finetuned", True)  # here it says whether there is a rope
        # A Granite 4 without Mamba layers or experts is converted to this, and keeps their keys.
        keys.ignore("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank")
        keys.ignore("expert_shared_feed_forward_length")
        return super().config() | {
            "attention_multiplier": float(keys.number("attention.scale", self.head_size**-0.5)),
            "embedding_multiplier": float(keys.number("embedding_scale", 1)),
            "residual_multiplier": float(keys.number("residual_scale", 1)),
            "logits_scaling": float(keys.number("logit_scale")),
        }
