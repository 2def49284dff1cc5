"""Projections skip the tokens that reach no result, and only those."""

import pytest
import torch
import torch.nn.functional as F

import atb_py as atb

from helpers import assert_close, bits, randn

QKV, OUT = randn(48, 16) / 4, randn(16, 16) / 4
MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 0, 1]])


def layers(x, shown):
    for _ in range(2):
        q, k, v = (part.unflatten(-1, (2, 8)).transpose(1, 2) for part in F.linear(x, QKV).chunk(3, -1))
        attended = F.scaled_dot_product_attention(q, k, v, shown).transpose(1, 2).flatten(2)
        x = F.layer_norm(x + F.gelu(F.linear(attended, OUT)), (16,))
    return x


def pooled(pool, shown=lambda mask: mask.bool()[:, None, None]):
    return lambda x, mask: pool(layers(x, shown(mask)), mask)


def mean(y, mask):
    return (y * mask[..., None].float()).sum(1) / mask.sum(1, keepdim=True)


SKIPPING = {
    "mean": pooled(mean),
    "max": pooled(lambda y, mask: y.masked_fill(~mask[..., None].bool(), -torch.inf).amax(1)),
    "max, by a float mask": pooled(
        lambda y, mask: y.masked_fill(mask[..., None].expand_as(y).float() == 0, -9).amax(1)
    ),
    "sum of the padding": pooled(lambda y, mask: (y * (mask[..., None].float() == 0)).sum(1)),
    "scaled": pooled(lambda y, mask: mean(F.layer_norm(y / 3, (16,)), mask)),
    "first": pooled(lambda y, mask: y[:, 0]),
    "picked": pooled(lambda y, mask: y.gather(1, mask.argmin(1).view(-1, 1, 1).expand(-1, 1, 16))),
    "pooling takes what attention hides": pooled(lambda y, mask: mean(y, 2 - mask * mask.flip(1) * 2)),
    "attention shows the padding": pooled(mean, shown=lambda mask: None),
}
WHOLE = {
    "hidden states": pooled(lambda y, mask: y),
    "both": pooled(lambda y, mask: (mean(y, mask), y)),
    "plain mean": pooled(lambda y, mask: y.mean(1)),
    "last": pooled(lambda y, mask: y[:, -1]),
    "shifted": pooled(lambda y, mask: mean(y.roll(1, 1), mask)),
    "a quotient": pooled(lambda y, mask: mean(F.layer_norm(y + (p := y @ OUT * y) / p, (16,)), mask)),
    "a logarithm": pooled(lambda y, mask: mean(F.layer_norm(y + (p := (y @ OUT * y).abs()) * p.log(), (16,)), mask)),
    "a norm without epsilon": pooled(lambda y, mask: mean(F.rms_norm(y @ OUT, (16,), eps=0.0), mask)),
    "mask from the layers": pooled(lambda y, mask: mean(y, (y[..., 0] > -9).long())),
}


@pytest.mark.parametrize("name", SKIPPING | WHOLE)
def test_results_are_eager_torchs(name):
    function = (SKIPPING | WHOLE)[name]
    graph = atb.graph(function)
    for mask in (MASK, MASK[1:, :4], MASK[2:]):
        x = randn(*mask.shape, 16)
        assert_close(graph(x, mask), function(x, mask))
        assert ("padding skipped" in graph.explain(x, mask)) == (name in SKIPPING)


def test_padding_is_not_computed():
    x, graph = randn(3, 5, 16), atb.graph(lambda x, mask: (x @ OUT) * mask[..., None])
    assert bits(graph(x.masked_fill(MASK[..., None] == 0, torch.nan), MASK)) == bits(graph(x, MASK))


def test_debug_computes_the_padding_too():
    x = randn(3, 5, 16)
    assert_close(atb.graph(SKIPPING["mean"]).debug(x, MASK), SKIPPING["mean"](x, MASK))
