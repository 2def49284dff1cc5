import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import atb_py as atb
from atb_py.models.generation.sampling import Sampling

SETTINGS = [
    {"seed": 0},
    {"temperature": 0.5},
    {"top_k": -1},
    {"top_k": 1},
    {"top_k": 7},
    {"top_k": 100_000},
    {"top_p": 0.9},
    {"top_p": 1e-6},
    {"temperature": 3.0, "top_p": 0.5},
    {"temperature": 1.7, "top_k": 40, "top_p": 0.8},
    {"min_p": 0.05},
    {"temperature": 2.0, "min_p": 0.02, "top_k": 90, "top_p": 0.7},
]


def warped(logits, temperature=1.0, top_k=-1, top_p=1.0, min_p=0.0, seed=None):
    scores = logits[None].double()
    cuts = MinPLogitsWarper(min_p), TopKLogitsWarper(top_k if top_k > 0 else len(logits)), TopPLogitsWarper(top_p)
    for warp in TemperatureLogitsWarper(temperature), *cuts:
        scores = warp(None, scores)
    return scores[0].softmax(0)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_distribution_is_that_of_transformers_warpers(settings):
    for logits in 3 * torch.randn(10, 2000, generator=torch.Generator().manual_seed(0)):
        ids, weights = Sampling(**settings).candidates(logits.numpy(), logits.max().item())
        ours = np.bincount(ids, weights, len(logits))
        np.testing.assert_allclose(ours / ours.sum(), warped(logits, **settings), rtol=1e-4)


def test_generate_draws_from_it(tiny):
    folder, model = tiny
    settings, count = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}, 3000
    results = atb.LLM(folder).generate([[7, 8]] * count, max_new_tokens=1, seed=0, **settings)
    seen = torch.tensor([result.token_ids[0] for result in results]).bincount(minlength=260)
    expected = count * warped(model(torch.tensor([[7, 8]])).logits[0, -1], **settings)
    assert expected.count_nonzero() > 5
    assert ((seen - expected).abs() <= 4 * expected.sqrt()).all()
