"""The ops against torch's own functions in float64. The case list uses our references; nothing here does."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import atb_py as atb
from atb_py.check.case import FLOATS

from helpers import assert_close, ints, randn

sdpa = partial(F.scaled_dot_product_attention, enable_gqa=True)


@pytest.fixture(params=FLOATS, ids=str)
def t(request):
    return partial(randn, dtype=request.param)


def agree(ours, theirs, *tensors):
    assert_close(ours(*tensors), theirs(*(x.double() if x.is_floating_point() else x for x in tensors)))


def rotate(x, cos, sin, interleave):
    """As a product of complex numbers, for tables that hold each angle twice."""
    real, imaginary = (x[..., 0::2], x[..., 1::2]) if interleave else x.chunk(2, -1)
    half = slice(0, None, 2) if interleave else slice(0, x.shape[-1] // 2)
    turned = torch.complex(real, imaginary) * torch.complex(cos[..., half], sin[..., half])
    return torch.view_as_real(turned).flatten(-2) if interleave else torch.cat([turned.real, turned.imag], -1)


def doubled(table, interleave):
    return table.repeat_interleave(2, -1) if interleave else torch.cat([table, table], -1)


def test_linear(t):
    x, weight, bias = t(2, 9, 77), t(45, 77), t(45)
    agree(atb.linear, F.linear, x, weight, bias)
    agree(lambda x, *_: atb.graph(lambda x: atb.linear(x, weight, bias))(x), F.linear, x, weight, bias)


def test_norms(t):
    x, residual, gamma, beta = t(5, 77), t(5, 77), t(77), t(77)
    agree(partial(atb.rms_norm, eps=0.1), lambda x, g: F.rms_norm(x, [77], g, 0.1), x, gamma)
    agree(partial(atb.layer_norm, eps=0.1), lambda x, g, b: F.layer_norm(x, [77], g, b, 0.1), x, gamma, beta)
    agree(lambda x, r: atb.rms_norm(x, residual=r), lambda x, r: (F.rms_norm(x + r, [77]), x + r), x, residual)
    agree(lambda x, r: atb.layer_norm(x, residual=r), lambda x, r: (F.layer_norm(x + r, [77]), x + r), x, residual)


def test_activations(t):
    x = t(3, 74) * 4
    for name, function in {"relu": F.relu, "gelu": F.gelu, "swish": F.silu, "sigmoid": F.sigmoid}.items():
        agree(partial(atb.activation, activation_type=name), function, x)
    agree(atb.swiglu, lambda x: F.silu(x[:, :37]) * x[:, 37:], x)
    agree(partial(atb.softmax, dim=0), partial(F.softmax, dim=0), x)
    agree(atb.trig, lambda x: (x.sin(), x.cos(), x.tan()), x * 1000)


def test_elewise(t):
    for name, function in {"add": torch.add, "sub": torch.sub, "realdiv": torch.div, "less": torch.lt}.items():
        agree(partial(atb.elewise, elewise_type=name), function, t(3, 1, 37), t(5, 37))


def test_movement(t):
    x = t(4, 6, 5)
    agree(partial(atb.gather, axis=1), lambda x, i: x[:, i], x, ints([[5, 0], [2, 2]]))
    agree(partial(atb.split, parts=[1, 5], dim=1), lambda x: x.split([1, 5], 1), x)
    agree(lambda *parts: atb.concat(parts, -1), lambda *parts: torch.cat(parts, -1), x, t(4, 6, 2))
    agree(partial(atb.transpose, perm=[2, 0, 1]), lambda x: x.permute(2, 0, 1), x)
    agree(partial(atb.slice, offsets=[1, -2, 0], size=[2, -1, 3]), lambda x: x[1:3, -2:, :3], x)


@pytest.mark.parametrize("interleave", [False, True])
def test_rope(t, interleave):
    def truth(q, k, cos, sin):
        return [rotate(x, cos[:, None], sin[:, None], interleave) for x in (q, k)]

    tables = [doubled(t(7, 36), interleave) for _ in "cs"]
    agree(partial(atb.rope, interleave=interleave), truth, t(7, 4, 72), t(7, 2, 72), *tables)


def test_rope_matrix(t):
    agree(atb.rope_matrix, lambda x, y, sin, cos: x * cos + x @ y * sin, t(2, 3, 5, 6), t(6, 6), t(5, 6), t(5, 6))


_NORMS = {
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], eps=0.01),
    "layer_norm_affine": lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias, 0.01),
    "rms_norm": lambda x, weight, bias: F.rms_norm(x, x.shape[-1:], eps=0.01),
    "rms_norm_affine": lambda x, weight, bias: F.rms_norm(x, x.shape[-1:], weight, 0.01),
    "l2_norm": lambda x, weight, bias: F.normalize(x, dim=-1, eps=0.01),
    "none": lambda x, weight, bias: x,
}


@pytest.mark.parametrize("norm_type", [kind.name.lower() for kind in atb.NormType])
def test_norm_rope_concat(t, norm_type):
    across = norm_type.endswith("_across_heads")

    def norm(x, weight, bias):
        return _NORMS[norm_type.removesuffix("_across_heads")](x.flatten(2) if across else x, weight, bias).view_as(x)

    def truth(q, k, v, eq, ek, ev, *rest):
        *affine, sin, cos = rest
        q, k, eq, ek = (norm(x, *affine[2 * i : 2 * i + 2]) for i, x in enumerate((q, k, eq, ek)))
        q, k, v = (torch.cat(pair, 1).transpose(1, 2) for pair in ((eq, q), (ek, k), (ev, v)))
        return rotate(q, cos, sin, True), rotate(k, cos, sin, True), v

    streams = [t(2, length, 3, 10) for length in (5, 5, 5, 2, 2, 2)]
    affine, tables = [t(30 if across else 10) for _ in range(8)], [doubled(t(7, 5), True) for _ in "sc"]
    options = {"norm_type": norm_type, "norm_added_type": norm_type, "rope_type": 1, "concat_order": 1, "eps": 0.01}
    agree(partial(atb.norm_rope_concat, **options), truth, *streams, *affine, *tables)


def test_attention(t):
    qkv = t(2, 6, 140, 24), t(2, 2, 140, 24), t(2, 2, 140, 24)
    behind = torch.arange(140)[:, None] - torch.arange(140)
    agree(atb.attention, sdpa, *qkv)
    agree(atb.attention, sdpa, *qkv, t(140, 140))
    agree(atb.attention, sdpa, *qkv, randn(2, 1, 140, 140) > 0)
    agree(partial(atb.attention, causal=True, scale=0.3), partial(sdpa, is_causal=True, scale=0.3), *qkv)
    agree(partial(atb.attention, window=9), partial(sdpa, attn_mask=(behind >= 0) & (behind < 9)), *qkv)


def test_ragged_and_paged_attention(t):
    lengths = [3, 137, 20]
    q, k, v = t(160, 6, 24), t(160, 2, 24), t(160, 2, 24)
    sequences = zip(*(x.double().transpose(0, 1).split(lengths, 1) for x in (q, k, v)), strict=True)
    truth = torch.cat([sdpa(*qkv, is_causal=True) for qkv in sequences], 1).transpose(0, 1)
    assert_close(atb.self_attention(q, k, v, ints(lengths), causal=True), truth)

    table = torch.arange(27).flip(0).view(3, 9)
    slots = torch.cat(
        [(row[:, None] * 16 + torch.arange(16)).flatten()[:n] for row, n in zip(table, lengths, strict=True)]
    )
    caches = t(2, 27, 16, 2, 24).fill_(torch.nan)
    atb.reshape_and_cache(k, v, *caches, slots)
    assert torch.equal(caches[1].flatten(0, 1)[slots], v)
    assert_close(atb.paged_attention(q, *caches, table, ints(lengths), query_start_loc=ints([0, 3, 140, 160])), truth)
    assert_close(atb.paged_attention(q[[2, 139, 159]], *caches, table, ints(lengths)), truth[[2, 139, 159]])


def test_a_query_that_sees_nothing_gives_zeros(t):
    out = atb.attention(t(1, 1, 2, 4), t(1, 1, 3, 4), t(1, 1, 3, 4), torch.tensor([[False] * 3, [True] * 3]))
    assert not out[0, 0, 0].any()
    assert out[0, 0, 1].all()


def test_ties_round_to_even():
    ones, steps = torch.tensor([1, 1 + 2**-7]).bfloat16(), torch.tensor([2**-8]).bfloat16()
    assert atb.elewise(ones, steps, "add").tolist() == [1, 1 + 2**-6]
