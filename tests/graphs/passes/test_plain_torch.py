"""Plain PyTorch reaches the fused kernels, and what only looks like a norm or a rope does not."""

import re

import pytest
import torch
import torch.nn.functional as F

import atb_py as atb


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def kernels(function, *tensors):
    """Holds the graph to torch, in float64 or with the same casts, and names its launches."""
    graph = atb.graph(function)
    results = graph(*tensors)
    if tensors[0].dtype == torch.float32:
        truth = function(*(tensor.double() for tensor in tensors))
        torch.testing.assert_close(results, truth, check_dtype=False, rtol=2**-14, atol=2**-14)
    else:
        torch.testing.assert_close(results, function(*tensors), rtol=2**-6, atol=2**-6)
    return re.findall(r"^ +\d+  (torch: \w+|\w+)", graph.explain(*tensors), re.MULTILINE)


def normed(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: w * normed(x),
        lambda x, w: x / (1e-3 + (x * x).mean(dim=[2], keepdim=True)).sqrt() * w,
        lambda x, w: (x.square().mean(-1, True) + 1e-3) ** -0.5 * x * w,
        lambda x, w: F.rms_norm(x, (24,), w, 1e-3),
        lambda x, w: F.rms_norm(x, (24,)) * w,
        lambda x, w: F.layer_norm(x, (24,), w, w),
    ],
)
def test_norms(norm):
    assert kernels(norm, torch.randn(2, 5, 24), torch.randn(24)) == ["norm"]


def test_casts_around_a_norm_are_kept():
    x, w = torch.randn(5, 24).bfloat16(), torch.randn(24).bfloat16()
    assert kernels(lambda x, w: (normed(x.float()) * w).type_as(x), x, w) == ["norm"]
    assert kernels(lambda x, w: w * normed(x.float()).to(x.dtype), x, w) == ["norm", "elementwise"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-3),
        lambda x, y: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-3),
        lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-3),
        lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) * 1e-3),
        lambda x, y: x * torch.rsqrt((x * y).mean(-1, keepdim=True) + 9.0),
    ],
)
def test_what_is_no_norm(function):
    assert "norm" not in kernels(function, torch.randn(8, 8), torch.randn(8, 8))


def half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def half_by_chunks(x):
    a, b = x.chunk(2, -1)
    return torch.cat([-b, a], -1)


def interleaved(x):
    a, b = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([-b, a], -1).flatten(-2)


def interleaved_by_steps(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


@pytest.mark.parametrize("rotated", [half, half_by_chunks, interleaved, interleaved_by_steps])
@pytest.mark.parametrize(
    ("shape", "table"),
    [
        ((2, 5, 3, 8), (1, 5, 1, 8)),
        ((2, 5, 3, 8), (2, 5, 1, 8)),
        ((2, 3, 3, 8), (3, 8)),
        ((2, 3, 5, 8), (2, 1, 5, 8)),
        ((2, 3, 1, 8), (2, 1, 1, 8)),
        ((5, 3, 8), (5, 1, 8)),
    ],
)
def test_ropes(rotated, shape, table):
    launched = kernels(lambda x, cos, sin: x * cos + rotated(x) * sin, *map(torch.randn, (shape, table, table)))
    assert [kernel for kernel in launched if kernel != "strided_copy"] == ["rope"]


@pytest.mark.parametrize(
    "rotated",
    [
        lambda x: torch.cat((x[..., 4:], x[..., :4]), -1),
        lambda x: torch.cat((x[..., 4:], -x[..., :4]), -1),
        lambda x: torch.cat((-x[..., :4], x[..., 4:]), -1),
        lambda x: torch.cat((-x[..., 4:], x[..., 1:5]), -1),
        lambda x: torch.cat((-x[..., 1::2], x[..., ::2]), -1),
        lambda x: torch.stack((-x[..., 4:], x[..., :4]), -1).flatten(-2),
        lambda x: torch.cat((-x[:, :, 1:], x[:, :, :1]), 2),
        lambda x: half(x * 2),
    ],
)
def test_what_is_no_rope(rotated):
    tensors = map(torch.randn, ((2, 5, 2, 8), (5, 1, 8), (5, 1, 8)))
    assert "rope" not in kernels(lambda x, cos, sin: x * cos + rotated(x) * sin, *tensors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", ["tokens first", "transposed last", "transposed first"])
def test_the_joint_attention_prologue_is_one_launch(layout, dtype):
    def prologue(q, k, v, text_q, text_k, text_v, weight, text_weight, cos, sin):
        axis = 1
        if layout == "transposed first":
            q, k, v, text_q, text_k, text_v = (x.transpose(1, 2) for x in (q, k, v, text_q, text_k, text_v))
            axis = 2
        else:
            cos, sin = cos[None, :, None], sin[None, :, None]
        q, k = (F.rms_norm(x, (8,), weight, 1e-6) for x in (q, k))
        text_q, text_k = (F.rms_norm(x, (8,), text_weight, 1e-6) for x in (text_q, text_k))
        q, k, v = (torch.cat(pair, axis) for pair in ((text_q, q), (text_k, k), (text_v, v)))
        q, k = ((x.to(cos.dtype) * cos + interleaved(x).to(cos.dtype) * sin).to(x.dtype) for x in (q, k))
        return [x.transpose(1, 2) if layout == "transposed last" else x for x in (q, k, v)]

    shapes = [*[(2, 5, 3, 8)] * 3, *[(2, 4, 3, 8)] * 3, (8,), (8,)]
    angles = torch.randn(9, 8)
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    assert kernels(prologue, *tensors, angles.cos(), angles.sin()) == ["norm_rope_concat"]


def test_queries_and_keys_with_tables_of_their_own_stay_apart():
    def ropes(q, k, a, b):
        return [(x * table + half(x) * table).transpose(1, 2) for x, table in ((q, a), (k, b))]

    assert "norm_rope_concat" not in kernels(ropes, *map(torch.randn, [*[(1, 5, 3, 8)] * 2, *[(5, 1, 8)] * 2]))


def test_attention_keeps_the_meaning_that_torch_gives_it():
    q, k = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8)

    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)

    assert kernels(attend, q, k) == ["attention"]
    # With fewer queries, torch aligns the first of them with the first key.
    assert "attention" in kernels(attend, q[:, :, :2], k)


def by_halves(x, cos, sin, sign=1):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin if sign > 0 else a * cos + b * sin], -1)


def turned(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


@pytest.mark.parametrize(
    ("function", "fused"),
    [
        (lambda x, cos, sin: by_halves(x, cos, sin), True),
        (lambda x, cos, sin: torch.cat([turned(x[..., :8], cos, sin), x[..., 8:]], -1), True),
        (lambda x, cos, sin: by_halves(x, cos, sin, -1), False),
        (lambda x, cos, sin: torch.cat([x[..., 8:], by_halves(x[..., :8], cos[..., :4], sin[..., :4], -1)], -1), False),
    ],
    ids=["halves", "a part of each head", "no rotation", "no rotation of a part"],
)
def test_ropes_from_halves_and_on_a_part(function, fused):
    launched = kernels(function, torch.randn(5, 3, 16), *torch.randn(2, 5, 1, 8))
    assert (launched[-1] == "rope" and "elementwise" not in launched) == fused


def test_a_part_that_goes_to_another_place_is_rotated_alone():
    launched = kernels(
        lambda x, cos, sin: torch.cat([x[..., 8:], turned(x[..., :8], cos, sin)], -1),
        torch.randn(5, 3, 16),
        *torch.randn(2, 5, 1, 8),
    )
    assert {"rope", "strided_copy"} == set(launched)


def test_a_table_that_is_joined_to_itself_is_made_at_its_full_width():
    frequencies = torch.rand(4)
    assert kernels(lambda p: torch.cat([(p * frequencies).cos()] * 2, -1), torch.randn(5, 1)) == ["elementwise"]
    assert "strided_copy" in kernels(lambda p: torch.cat([(p * frequencies).cos()] * 2, -1), torch.randn(5, 4))
