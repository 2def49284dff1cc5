"""The routers of transformers' mixtures, as they are written."""

import importlib

import pytest
import torch
from torch.testing import assert_close

import atb_py as atb

GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
# The family, its router, and what its config changes.
ROUTERS = [
    ("mixtral", "MixtralTopKRouter", {}),
    ("qwen2_moe", "Qwen2MoeTopKRouter", {"norm_topk_prob": False}),
    ("qwen3_next", "Qwen3NextTopKRouter", {}),
    ("gpt_oss", "GptOssTopKRouter", {}),
    ("deepseek_v2", "DeepseekV2TopkRouter", {"topk_method": "greedy", **GROUPS}),
    ("deepseek_v2", "DeepseekV2TopkRouter", {"topk_method": "group_limited_greedy", **GROUPS}),
    ("deepseek_v3", "DeepseekV3TopkRouter", GROUPS),
    ("glm4_moe", "Glm4MoeTopkRouter", {**GROUPS, "n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
    ("gemma4", "Gemma4TextRouter", {}),
    ("granitemoe", "GraniteMoeTopKRouter", {}),
    ("ernie4_5_moe", "Ernie4_5_MoeTopKRouter", {}),
    ("minimax_m2", "MiniMaxM2TopKRouter", {}),
    ("phimoe", "PhimoeTopKRouter", {}),
]


class Config:
    hidden_size = 24
    num_experts = num_local_experts = 16
    num_experts_per_tok = top_k_experts = 3
    norm_topk_prob = True
    rms_norm_eps = moe_norm_min = 1e-6
    router_jitter_noise = input_jitter_noise = 0.1


def router_of(family, name, changes):
    torch.manual_seed(0)
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    router = getattr(module, name)(type("Config", (Config,), changes)).eval().requires_grad_(False)
    for tensor in (*router.parameters(), *router.buffers()):
        tensor.normal_(std=0.3)
    bias = [torch.randn(Config.num_experts) * 0.3] * (family == "minimax_m2")
    return lambda x: router(x, *bias)[1:]


def by_id(weights, experts):
    experts, order = experts.sort(1)
    return weights.gather(1, order), experts


@pytest.mark.parametrize(("family", "name", "changes"), ROUTERS)
def test_a_router_needs_no_torch_step(family, name, changes):
    router = router_of(family, name, changes)
    graph = atb.graph(router, strict=True)
    for tokens in (5, 70, 1):
        x = torch.randn(tokens, Config.hidden_size)
        assert_close(by_id(*graph(x)), by_id(*router(x)))
