"""ATB's int8 modes, against their formulas in int64 and float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import atb_py as atb

from helpers import assert_close, forward, ints, kernels, randn, refused, seeded

INT8 = {"quant_type": atb.QUANT_INT8}
DYNAMIC = {**INT8, "dynamic_quant_type": atb.DYNAMIC_QUANT_SYMMETRIC}
halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])


def random_bytes(*shape):
    return torch.randint(-128, 128, shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.int8)


def assert_rounds(result, truth):
    """Tighter than ATB's one step: only a value next to a tie may go either way."""
    assert (result.dtype, result.shape) == (torch.int8, truth.shape)
    assert ((result - truth.clamp(-128, 127)).abs() <= 0.5 + 1e-3).all()


@seeded
@given(st.integers(1, 14), st.integers(1, 100), st.integers(1, 110), st.booleans(), st.booleans())
def test_linear_sums_are_exact(m, k, n, transpose_a, transpose_b):
    x, weight, bias = random_bytes(m, k), random_bytes(n, k), (randn(n) * 1e4).int()
    operands = x.T.contiguous() if transpose_a else x, weight if transpose_b else weight.T.contiguous()
    [y] = forward(
        atb.LinearParam(transpose_a, transpose_b, out_data_type=atb.ACL_FLOAT), *operands, bias, torch.ones(n)
    )
    assert torch.equal(y.long(), x.long() @ weight.long().T + bias)


@pytest.mark.parametrize("other", [-128, 127])
def test_linear_neither_saturates_nor_rounds_at_the_greatest_depth(other):
    depth = 2**17 - 1
    x, weight = ints([[-128] * depth] * 5, torch.int8), ints([[other] * depth] * 2, torch.int8)
    bias = ints([128 * other * depth + 1, 128 * other * depth - 3])
    [y] = forward(atb.LinearParam(out_data_type=atb.ACL_FLOAT16), x, weight, bias, torch.ones(2))
    assert y.tolist() == [[1, -3]] * 5


@pytest.mark.parametrize("carrier", [torch.float32, torch.int64, torch.uint64])
@pytest.mark.parametrize(("out", "dtype"), [(atb.ACL_FLOAT16, torch.float16), (atb.ACL_BF16, torch.bfloat16)])
def test_linear_per_channel(out, dtype, carrier):
    x, weight, bias, scale = random_bytes(2, 9, 600), random_bytes(2, 70, 600), (randn(2, 70) * 99).int(), randn(2, 70)
    scale *= 1e-3
    # The high half holds an offset that this mode does not read.
    packed = scale if carrier == torch.float32 else (scale.view(torch.int32).long() % 2**32 + 2**46).view(carrier)
    param = atb.LinearParam(out_data_type=out, quant_mode="per_channel")
    [y] = forward(param, x, weight, bias, packed)
    assert y.dtype == dtype
    assert_close(y, (x.double() @ weight.double().mT + bias[:, None]) * scale[:, None])
    assert kernels(atb.Operation(param), x, weight, bias, packed) == ["linear"]


def test_dynamic_quant_feeds_linear_per_token_in_a_graph():
    builder = atb.Builder("w8a8")
    x, weight, scale = map(builder.add_input, ("x", "weight", "scale"))
    quant = builder.add_node([x], atb.ElewiseParam("elewise_dynamic_quant"))
    param = atb.LinearParam(has_bias=False, out_data_type=atb.ACL_BF16, quant_mode="per_token")
    linear = builder.add_node([quant.get_output(0), weight, scale, quant.get_output(1)], param)
    for name in (quant.get_output(0), quant.get_output(1), linear.get_output(0)):
        builder.mark_output(name)
    graph, weight, scale = builder.build(), random_bytes(50, 70), randn(50) / 100
    for tokens in (3, 1, 200):
        q, token_scale, y = graph.forward([randn(tokens, 70, dtype=torch.bfloat16), weight, scale])
        assert_close(y, q.double() @ weight.double().T * scale * token_scale[:, None])


def rms(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def layer(x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()


@halves
@pytest.mark.parametrize(("param", "norm"), [(atb.RmsNormParam, rms), (atb.LayerNormParam, layer)])
def test_norm(param, norm, dtype):
    x, gamma, beta = randn(2, 5, 77, dtype=dtype) + 1, randn(77, dtype=dtype), randn(1, 77, dtype=dtype)
    scale, y = torch.tensor([0.02], dtype=dtype), norm(x.double()) * gamma + beta
    [q] = forward(param(1, INT8), x, gamma, beta, scale, ints([-9], torch.int8))
    assert_rounds(q, y / scale - 9)
    assert (q.min(), q.max()) == (-128, 127)

    q, row_scale = forward(param(1, DYNAMIC), x, gamma, beta)
    assert_rounds(q, y / y.abs().amax(-1, keepdim=True) * 127)
    torch.testing.assert_close(row_scale, (y.abs().amax(-1) / 127).float(), atol=0, rtol=1e-6)


@halves
def test_norms_with_a_residual(dtype):
    x, residual, gamma, beta = (randn(*shape, dtype=dtype) for shape in ((5, 77), (5, 77), (77,), (77,)))
    scale, offset, total = torch.tensor([0.03], dtype=dtype), ints([4], torch.int8), x.double() + residual

    q, summed = forward(atb.RmsNormParam(2, pre_norm_param=INT8), x, residual, gamma, beta, scale, offset)
    assert_rounds(q, (rms(total) * gamma + beta) / scale + 4)
    assert_close(summed, total)

    q, y = forward(atb.RmsNormParam(3, post_norm_param=INT8), x, residual, gamma, scale, offset)
    assert_rounds(q, rms(total) * gamma / scale + 4)
    assert_close(y, rms(total) * gamma)

    y, q = forward(atb.LayerNormParam(3, post_norm_param=INT8), x, residual, gamma, beta, scale, offset)
    assert_rounds(q, (layer(total) * gamma + beta) / scale + 4)
    assert_close(y, layer(total) * gamma + beta)


@halves
def test_elewise(dtype):
    x, scale, offset = randn(3, 5, 41, dtype=dtype), randn(41, dtype=dtype) / 20, random_bytes(41)
    exact, none = x.double(), ints([], torch.int8)
    assert_rounds(*forward(atb.ElewiseParam(6, {"input_scale": 70.5, "input_offset": -3}), x), exact * 70.5 - 3)
    assert_rounds(*forward(atb.ElewiseParam(17), x, scale, offset), exact / scale + offset)
    assert_rounds(*forward(atb.ElewiseParam(17), x, scale[:1], none), exact / scale[0])

    q = random_bytes(3, 5, 41)
    assert_close(forward(atb.ElewiseParam(18), q, scale, offset), (q.double() - offset) * scale)
    assert_close(forward(atb.ElewiseParam(18), q, scale, none), q.double() * scale)

    q, row_scale = forward(atb.ElewiseParam(19), x)
    assert_rounds(q, exact * 127 / exact.abs().amax(-1, keepdim=True))
    assert torch.equal(row_scale, (exact.abs().amax(-1) / 127).float())


def test_ties_go_to_even_and_edges_are_defined():
    x = torch.tensor([[0.5, 1.5, -2.5, 1e30, -torch.inf, torch.nan]])
    assert forward(atb.ElewiseParam("elewise_quant"), x)[0].tolist() == [[0, 2, -2, 127, -128, 0]]
    q, scale = forward(atb.ElewiseParam("elewise_dynamic_quant"), torch.tensor([[0.0, 0.0], [1.0, torch.nan]]))
    assert not q.any()
    assert scale[0] == 0
    assert scale[1].isnan()


def test_wrong_operands_are_named():
    param, x = atb.LinearParam(has_bias=False, out_data_type=atb.ACL_BF16), random_bytes(2, 8)
    with refused("x: expected int8, got float32"):
        forward(param, x.float(), x, torch.ones(2))
    with refused(r"deq_scale: expected shape \[2\], got float32\[3\]"):
        forward(param, x, x, torch.ones(3))
    with refused("at most 131071 columns"):
        forward(param, random_bytes(1, 2**17), random_bytes(1, 2**17), torch.ones(1))
    with refused("scale: expected one value, or the last axes"):
        forward(atb.ElewiseParam(17), x.half(), torch.ones(2), x[0, :0])
