"""The twins have a bf16 product on any machine."""

import pytest
import torch
from torch.nn.functional import gelu, linear, scaled_dot_product_attention

import atb_py as atb

from helpers import bits, on_processor, randn

FIRST, SECOND, QKV = (randn(rows, 64, seed=seed) / 8 for seed, rows in enumerate([64, 64, 192]))


@pytest.fixture(autouse=True)
def _with_a_bf16_product():
    with on_processor("plain"):
        yield


def narrows(function, x, precision="fast"):
    return "results in bf16" in atb.graph(function, precision=precision).explain(x)


def attention(x):
    q, k, v = linear(x, QKV).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
    return scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def test_a_result_between_two_products_is_narrowed_to_the_same_effect():
    def both(x):
        hidden = gelu(linear(x, FIRST))
        return linear(hidden, SECOND), hidden

    def last(x):
        return both(x)[0]

    x = randn(5, 64)
    assert (narrows(last, x), narrows(both, x), narrows(last, x, "exact")) == (True, False, False)
    assert bits(atb.graph(last, precision="fast")(x)) == bits(atb.graph(both, precision="fast")(x)[0])


def test_a_residual_stays_wide():
    assert not narrows(lambda x: linear(hidden := linear(x, FIRST), SECOND) + hidden, randn(5, 64))


def test_attention_is_narrowed_only_between_projections():
    x = randn(2, 9, 64)
    assert not narrows(attention, x)

    def block(x):
        return linear(attention(x), SECOND)

    assert narrows(block, x)
    result, truth = atb.graph(block, precision="fast")(x), block(x)
    assert result.dtype == torch.float32
    assert (result - truth).norm() < 2**-6 * truth.norm()
