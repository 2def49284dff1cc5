"""Each fusion fires on graphs of plain ops, however they are spelled, and declines where it must."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import atb_py as atb
from atb_py.check.case import Case
from atb_py.check.cases.headline import rotation_matrix
from atb_py.check.compare import worst_error

from helpers import ints, kernels, randn

W, W2, NARROW, WIDE = randn(8, 8), randn(8, 8), randn(4, 8), randn(16, 8)
ROW, GAMMAS = randn(8), randn(4, 8)


def check(function, *inputs, launches=None, declined=None):
    """Whether or not it fuses, the result is right."""
    graph = atb.graph(function)
    assert worst_error(Case("", graph, *inputs)) <= 1
    if launches is not None:
        assert kernels(graph, *inputs) == launches.split()
    if declined:
        assert declined in graph.explain(*inputs).partition("not fused:")[2]


def joint_attention(norm, *, rope=True, interleave=True, added_eps=1e-6, to_heads=lambda x: x.transpose(1, 2)):
    def prepare(q, k, v, eq, ek, ev, cos, sin):
        q, k = norm(q, GAMMAS[0], eps=1e-6), norm(k, GAMMAS[1], eps=1e-6)
        eq, ek = norm(eq, GAMMAS[2], eps=added_eps), norm(ek, GAMMAS[3], eps=added_eps)
        q, k, v = (torch.cat(pair, dim=1) for pair in ((eq, q), (ek, k), (ev, v)))
        q, k = atb.rope(q, k, cos, sin, interleave=interleave) if rope else (q, k)
        return [to_heads(x) for x in (q, k, v)]

    return prepare


STREAMS = [*randn(3, 2, 5, 3, 8), *randn(3, 2, 2, 3, 8), randn(7, 8), randn(7, 8)]


@pytest.mark.parametrize(
    "function",
    [
        joint_attention(atb.rms_norm),
        joint_attention(atb.rms_norm, interleave=False, to_heads=lambda x: x.permute(0, 2, 1, 3)),
        joint_attention(atb.rms_norm, rope=False, to_heads=partial(atb.transpose, perm=[0, -2, 1, -1])),
        joint_attention(partial(atb.layer_norm, beta=ROW)),
        joint_attention(lambda x, _, eps: atb.layer_norm(x, eps=eps)),
        joint_attention(lambda x, *_, **__: x),
    ],
)
def test_norm_rope_concat(function):
    check(function, *STREAMS, launches="norm_rope_concat")


def test_norm_rope_concat_of_one_stream_with_fewer_key_heads():
    def prepare(q, k, cos, sin):
        q, k = atb.rope(atb.rms_norm(q), atb.rms_norm(k), cos, sin)
        return k.transpose(1, 2), q.transpose(1, 2)

    check(prepare, randn(2, 5, 4, 8), randn(2, 5, 2, 8), *randn(2, 5, 4), launches="norm_rope_concat")


def test_norm_rope_concat_declines():
    check(joint_attention(atb.rms_norm, added_eps=0.5), *STREAMS, declined="different epsilons")
    check(joint_attention(atb.rms_norm), *STREAMS[:6], *randn(2, 2, 7, 8), declined="does not share its tables")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, sin, cos: x * cos + (x @ y) * sin,
        lambda x, y, sin, cos: sin * torch.matmul(x, y) + cos * x,
        lambda x, y, sin, cos: torch.add(x.mul(cos), F.linear(x, y.T) * sin),
        lambda x, _, sin, cos: x * cos + (x @ rotation_matrix(8)) * sin,
    ],
)
def test_rope_matrix(function):
    check(function, randn(2, 3, 5, 8), rotation_matrix(8), *randn(2, 5, 8), launches="rope_matrix")


def test_rope_matrix_declines():
    x, tables = randn(2, 3, 5, 8), randn(2, 5, 8)
    check(lambda x, sin, cos: (x * cos + (p := x @ W) * sin, p), x, *tables, declined="needed elsewhere")
    check(lambda x, sin, cos: x * cos + (x @ W) * sin, x, *tables[..., :1], declined="sin: expected width 8")
    check(lambda x, sin, cos: x * cos + (-x @ W) * sin, x, *tables, launches="elementwise linear elementwise")


def test_trig():
    x = randn(3, 5)
    check(lambda x: (x.tan(), torch.cos(x), x.sin()), x, launches="trig")
    check(lambda x: ((x * 2).cos(), (x * 2).sin()), x, launches="elementwise trig")
    check(lambda x: (x.sin(), (-x).cos()), x, launches="elementwise elementwise")
    check(lambda x: (x.sin(), x.cos()), ints([1, 2]), declined="got int32")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, r: atb.rms_norm(x + r, ROW),
        lambda x, r: (atb.rms_norm(total := torch.add(r, x)), total),
        lambda x, r: (total := atb.elewise(x, r, "add"), atb.layer_norm(total, ROW, ROW)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_residual_with_the_norm(function, dtype):
    check(function, randn(3, 8, dtype=dtype), randn(3, 8), launches="norm")


def test_a_broadcast_sum_stays_out_of_the_norm():
    check(lambda x: atb.rms_norm(x + ROW), randn(3, 8), launches="elementwise norm", declined="residual: expected")


def test_sibling_projections():
    def qkv(x, lengths):
        q, k, v = atb.linear(x, WIDE), F.linear(x, NARROW, ROW[:4]), x @ W[:, :4]
        return atb.self_attention(*(part.unflatten(1, (-1, 4)) for part in (q, k, v)), lengths)

    check(qkv, randn(5, 8) / 4, ints([2, 3]), launches="linear attention")


def test_sibling_projections_decline():
    x = randn(3, 8)
    check(lambda x, a, b: (x @ a, x @ b), x, W, W2, launches="linear linear", declined="given at the call")
    check(lambda x: (atb.linear(x, W), atb.linear(x, W2.half())), x, declined="one dtype")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, r: atb.linear(x, W) + ROW,
        lambda x, r: ROW[None] + x @ W,
        lambda x, r: r + (F.linear(x, W) + ROW),
        lambda x, r: atb.linear(x, W, ROW) + x,
        lambda x, r: atb.swiglu(atb.linear(x, WIDE) + GAMMAS[:2].flatten()) + r,
        lambda x, r: F.silu(x @ W) * (x @ W2 + ROW),
        lambda x, r: atb.linear(x, W) * atb.activation(atb.linear(x, W2), "swish"),
        lambda x, r: F.silu((halves := atb.linear(x, WIDE).chunk(2, -1))[0]) * halves[1],
    ],
)
def test_bias_residual_and_swiglu_into_the_projection(function):
    check(function, randn(2, 3, 8), randn(2, 3, 8), launches="linear")


def test_epilogues_decline():
    x = randn(3, 8)
    check(lambda x: ((y := x @ W) + ROW, y), x, launches="linear elementwise", declined="needed elsewhere")
    check(lambda x: (y := x @ W) + (y * x).exp(), x / 4, launches="linear elementwise")
    check(lambda x: x @ W + x[:, :1], x, launches="linear elementwise", declined="residual: expected")
    check(lambda x: F.silu((halves := atb.linear(x, WIDE).chunk(2, -1))[1]) * halves[0], x)
    graph = atb.graph(lambda x, r: x @ W + r)
    assert graph(x.half(), x).dtype == torch.float32


def prologue(q, k, v, cos, sin, *cache, norm=True, keep_keys=False):
    q, k = (atb.rms_norm(q, GAMMAS[0]), atb.rms_norm(k, GAMMAS[1])) if norm else (q, k)
    q, k = atb.rope(q.flatten(1), k.flatten(1), cos, sin)
    return q, *atb.reshape_and_cache(k.view(-1, 2, 8), v, *cache), *[k] * keep_keys


def prologue_inputs():
    return randn(3, 4, 8), *randn(2, 3, 2, 8), *randn(2, 3, 8), *randn(2, 2, 4, 2, 8), ints([7, -1, 2])


def test_norm_rope_and_cache_write():
    check(prologue, *prologue_inputs(), launches="rope")
    check(partial(prologue, norm=False), *prologue_inputs(), launches="rope")
    check(partial(prologue, keep_keys=True), *prologue_inputs(), declined="needed elsewhere")


def test_the_cache_write_is_not_moved_before_a_read():
    def peek(q, k, v, cos, sin, keys, values, slots):
        q, k = atb.rope(q, k, cos, sin)
        seen = q[:2] + keys[:, :, 0]
        return seen, *atb.reshape_and_cache(k, v, keys, values, slots)

    check(peek, *prologue_inputs(), declined="must run in between")


def test_a_chain_is_one_launch_with_its_program_in_the_tiling():
    def chain(x, y, factor):
        return torch.sigmoid((z := x * y + ROW) * factor) * z - y.abs().sqrt()

    inputs = randn(3, 8), randn(3, 1)
    check(partial(chain, factor=2), inputs[0], randn(3, 8), launches="elementwise")
    plans = [atb.graph(chain).setup([*inputs, factor]) for factor in (2, 3)]
    assert plans[0].launches[-1].tiling != plans[1].launches[-1].tiling


def test_a_chain_too_long_or_wide_for_one_program_is_cut():
    check(lambda x: sum(range(100), x), randn(5), launches="elementwise elementwise")
    check(lambda *xs: sum(xs[1:], xs[0]), *randn(20, 5), launches="elementwise elementwise")


def test_a_chain_drops_roundings_but_not_casts():
    x = torch.tensor([2.0**-10])
    assert atb.graph(lambda x: (x + 1) - 1)(x.bfloat16()).item() == 2.0**-10
    assert atb.graph(lambda x: (x + 1).bfloat16() - 1)(x).item() == 0
    assert atb.graph(lambda x: (x + 1.5).to(torch.int32) * 0.5)(x).item() == 0.5


def test_dead_and_repeated_nodes_go():
    check(lambda x: (atb.softmax(x), x + 1)[1], randn(3, 8), launches="elementwise")
    check(lambda x: atb.softmax(x) * atb.softmax(x), randn(3, 8), launches="softmax elementwise")
    check(lambda x: atb.rms_norm(x) * atb.rms_norm(x, eps=1), randn(3, 8), launches="norm norm elementwise")


def test_constants_fold():
    inner = atb.graph(lambda x, weight: x @ atb.softmax(weight * 2).T)
    check(lambda x: inner(x, W), randn(3, 8), launches="linear")
