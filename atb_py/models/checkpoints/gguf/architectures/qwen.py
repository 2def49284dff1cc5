"""The Qwens that have attention in every layer."""

from atb_py.models.checkpoints.gguf.architectures.architecture import DENSE, EXPERTS, QK_NORMS, Architecture, Config


class Qwen2(Architecture):
    model_type = "qwen2"


class Qwen3(Architecture):
    model_type = "qwen3"
    names = DENSE | QK_NORMS


class Qwen3Moe(Architecture):
    model_type = "qwen3_moe"
    names = DENSE | QK_NORMS | EXPERTS

    def mlp(self) -> Config:
        return super().mlp() | self.experts() | {"norm_topk_prob": True}  # llama.cpp always does, and no key says
