"""The routers of transformers' mixtures, as they are written, and spellings that only look like them."""

import importlib

import pytest
import torch
from torch.testing import assert_close

import atb_py as atb

from helpers import kernels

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
def test_a_router_becomes_one_launch(family, name, changes):
    router = router_of(family, name, changes)
    graph = atb.graph(router, strict=True)
    for tokens in (5, 70, 1):
        x = torch.randn(tokens, Config.hidden_size)
        assert_close(by_id(*graph(x)), by_id(*router(x)))
    launches = kernels(graph, torch.randn(9, Config.hidden_size))
    if family == "gemma4":  # it has a norm before, and a scale for each expert after
        assert launches[launches.index("linear") + 1] == "route"
    elif family != "phimoe":  # its two softmaxes are no top-k
        assert launches == ["linear", "route"]


BIAS = torch.linspace(-0.2, 0.2, 12)


def in_groups(scores, k, *, outside=0.0, kept=2, mark=1, spread=lambda x: x[..., None].expand(-1, 4, 3), of=None):
    merits = (scores if of is None else of).view(-1, 4, 3).amax(2)
    shown = torch.zeros_like(merits).scatter(1, merits.topk(kept).indices, mark)
    return tuple(scores.masked_fill(~spread(shown).reshape(-1, 12).bool(), outside).topk(k))


def over(total, weights, experts):
    return weights / total(weights), experts


def picked(choice, scores):
    experts = choice.topk(3).indices
    return scores.gather(1, experts), experts


def with_its_scores(x):
    scores = x.softmax(1)
    return *over(lambda w: w.sum(1, keepdim=True), *scores.topk(3)), scores


LOOKALIKES = {
    "a softmax over the tokens": lambda x: tuple(x.softmax(0).topk(3)),
    "a choice of tokens": lambda x: tuple(x.softmax(1).topk(3, 0)),
    "a sum over the tokens": lambda x: over(lambda w: w.sum(0, keepdim=True), *x.sigmoid().topk(3)),
    "a sum of others": lambda x: over(lambda _: x.exp().sum(1, keepdim=True), *x.sigmoid().topk(3)),
    "a clamp first": lambda x: over(lambda w: w.sum(1, keepdim=True).clamp(min=2.4) + 1, *x.sigmoid().topk(3)),
    "two softmaxes": lambda x: (x.softmax(1).topk(3).values.softmax(1), x.softmax(1).topk(3).indices),
    "biased weights": lambda x: tuple((x.sigmoid() + BIAS).topk(3)),
    "a bias on the logits": lambda x: picked((x + BIAS).sigmoid(), x.sigmoid()),
    "a bias for each token": lambda x: picked(x.sigmoid() + x.flip(0), x.sigmoid()),
    "a softmax of biased choices": lambda x: (picked(x + BIAS, x)[0].softmax(1),),
    "scores that are needed": with_its_scores,
    "more choices than the groups hold": lambda x: in_groups(x.softmax(1), 5, kept=1)[:1],
    "hidden experts that win": lambda x: in_groups(x.sigmoid(), 3, outside=0.7)[:1],
    "negative scores": lambda x: in_groups(x - 1, 3)[:1],
    "scores that underflow": lambda x: in_groups((x * 200).softmax(1), 6)[:1],
    "no group marked": lambda x: in_groups(x.sigmoid(), 3, mark=0)[:1],
    "groups that alternate": lambda x: in_groups(x.sigmoid(), 3, spread=lambda s: s[:, None].expand(-1, 3, 4)),
    "merits of other scores": lambda x: in_groups(x.sigmoid(), 3, of=-x),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_a_router_keeps_its_meaning(name):
    torch.manual_seed(0)
    x = torch.randn(40, 12)
    assert_close(atb.graph(LOOKALIKES[name], strict=True)(x), LOOKALIKES[name](x))


def test_casts_around_a_router_cost_no_launch():
    def router(logits):
        weights, experts = logits.float().softmax(-1).topk(2)
        return weights.to(logits.dtype), experts.int()

    graph, logits = atb.graph(router), torch.arange(24.0).sin().view(3, 8).bfloat16()
    assert_close(graph(logits), router(logits))
    assert kernels(graph, logits) == ["route"]
