"""Each float mode of ATB's Params against its formula in float64, and the modes that are refused."""

import math

import numpy as np
import pytest
import torch

import atb_py as atb

from helpers import assert_close, forward, ints, randn, refused

every_float = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])


def holds(param, formula, *tensors):
    truth = formula(*(x.double() if x.is_floating_point() else x for x in tensors))
    assert_close(forward(param, *tensors), truth)


def make(dtype, *shapes):
    return [randn(*shape, dtype=dtype) for shape in shapes]


def sigmoid(x):
    return 1 / (1 + (-x).exp())


@every_float
def test_linear(dtype):
    holds(atb.LinearParam(), lambda x, w, b: x @ w.T + b, *make(dtype, (2, 5, 24), (9, 24), (1, 9)))
    holds(atb.LinearParam(True, False, False), lambda x, w: x.T @ w, *make(dtype, (24, 5), (24, 9)))
    holds(atb.LinearParam(), lambda x, w, b: x @ w.mT + b[:, None], *make(dtype, (2, 5, 24), (2, 9, 24), (2, 9)))
    ein_sum = atb.LinearParam(False, False, False, matmul_type="matmul_ein_sum")
    holds(ein_sum, lambda x, w: torch.einsum("mbk,bkn->mbn", x, w), *make(dtype, (5, 2, 24), (2, 24, 9)))
    accum = randn(5, 9)
    accumulate = atb.LinearParam(has_bias=False, en_accum=True)
    holds(accumulate, lambda x, w, a: a + x @ w.T, *make(dtype, (5, 24), (9, 24)), accum)


@every_float
def test_rms_norm(dtype):
    def rstd(x, axes=-1):
        return (x.square().mean(axes, keepdim=True) + 0.01) ** -0.5

    def norm(**fields):
        return atb.RmsNormParam(1, {"epsilon": 0.01, **fields})

    x, residual, gamma, bias = make(dtype, (3, 4, 20), (3, 4, 20), (20,), (1, 20))
    holds(norm(), lambda x, g: x * rstd(x) * g, x, gamma)
    holds(norm(precision_mode="high_performance_mode"), lambda x, g: x * rstd(x) * g, x, gamma)
    holds(norm(model_type="gemma_model"), lambda x, g: x * rstd(x) * (1 + g), x, gamma)
    holds(norm(rstd=True), lambda x, g: (x * rstd(x, (1, 2)) * g, rstd(x, (1, 2))), x, residual[0])
    for addends in ([x, residual], [x, bias, residual]):
        fields, total = {"epsilon": 0.01, "has_bias": len(addends) == 3}, sum(a.double() for a in addends)
        y = total * rstd(total) * gamma
        assert_close(forward(atb.RmsNormParam(2, pre_norm_param=fields), *addends, gamma), (y, total))
        assert_close(forward(atb.RmsNormParam(3, post_norm_param=fields), *addends, gamma), y)


@every_float
def test_layer_norm(dtype):
    def norm(x, gamma, beta, axes=-1):
        centred = x - x.mean(axes, keepdim=True)
        return centred / (centred.square().mean(axes, keepdim=True) + 1e-5).sqrt() * gamma + beta

    two_axes = atb.LayerNormParam(1, {"begin_norm_axis": -2})
    holds(two_axes, lambda *t: norm(*t, (1, 2)), *make(dtype, (3, 4, 5), (4, 5), (4, 5)))
    tensors, zoom = make(dtype, (3, 20), (3, 20), (20,), (20,)), {"zoom_scale_value": 0.5}
    holds(atb.LayerNormParam(2, pre_norm_param=zoom), lambda x, r, *t: (norm(x + r / 2, *t), x + r / 2), *tensors)
    holds(atb.LayerNormParam(3, post_norm_param=zoom), lambda x, r, *t: norm(x + r / 2, *t), *tensors)


@every_float
def test_elewise(dtype):
    x, y = make(dtype, (3, 1, 20), (4, 20))
    for kind, formula in {"cos": torch.cos, "sin": torch.sin, "neg": torch.neg, "tanh": torch.tanh}.items():
        holds(atb.ElewiseParam(f"elewise_{kind}"), formula, x)
    holds(atb.ElewiseParam("elewise_muls", muls_param={"var_attr": -2.7}), lambda x: x * -2.7, x)
    for kind, formula in {"add": torch.add, "mul": torch.mul, "realdiv": torch.div, "sub": torch.sub}.items():
        holds(atb.ElewiseParam(f"elewise_{kind}"), formula, x, y)
    for kind, formula in {"less": torch.lt, "greater": torch.gt, "equal": torch.eq}.items():
        [flags] = forward(atb.ElewiseParam(f"elewise_{kind}"), x.round(), y.round())
        torch.testing.assert_close(flags, formula(x.round(), y.round()).to(torch.int8))


def test_elewise_on_integers():
    a, b, big = ints([0, 0, 1, 1], torch.int8), ints([0, 1, 0, 1], torch.int8), ints([2**60 + 1], torch.int64)
    holds(atb.ElewiseParam("elewise_logical_not"), lambda a: 1 - a, a)
    holds(atb.ElewiseParam("elewise_logical_and"), torch.minimum, a, b)
    holds(atb.ElewiseParam("elewise_logical_or"), torch.maximum, a, b)
    for kind, formula in {"add": torch.add, "sub": torch.sub, "less": torch.lt, "greater": torch.gt}.items():
        holds(atb.ElewiseParam(f"elewise_{kind}"), formula, big, big + ints([-1, 0, 1]))


@pytest.mark.parametrize(
    ("source", "target", "result"),
    [
        (torch.float32, atb.ACL_DT_UNDEFINED, torch.float16),
        (torch.bfloat16, atb.ACL_DT_UNDEFINED, torch.float32),
        (torch.float16, atb.ACL_FLOAT, torch.float32),
        (torch.float32, atb.ACL_BF16, torch.bfloat16),
        (torch.int32, atb.ACL_INT64, torch.int64),
        (torch.int64, atb.ACL_INT32, torch.int32),
    ],
)
def test_cast(source, target, result):
    x = (randn(50) * 1e4).to(source)
    [y] = forward(atb.ElewiseParam("elewise_cast", out_tensor_type=target), x)
    torch.testing.assert_close(y, x.to(result), atol=0, rtol=0)


@every_float
def test_activation(dtype):
    def swiglu(x):
        return x[:, :20] * sigmoid(x[:, :20]) * x[:, 20:]

    x, dy = randn(3, 40, dtype=dtype) * 3, randn(3, 20, dtype=dtype)
    formulas = {
        atb.ACTIVATION_RELU: lambda x: (x + x.abs()) / 2,
        atb.ACTIVATION_GELU: lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
        atb.ACTIVATION_FAST_GELU: lambda x: x * sigmoid(1.702 * x),
        atb.ACTIVATION_FASTER_GELU_FORWARD: lambda x: x * sigmoid(1.702 * x),
        atb.ACTIVATION_SWISH: lambda x: x * sigmoid(0.6 * x),
        atb.ACTIVATION_LOG: torch.log,
        atb.ACTIVATION_SIGMOID: sigmoid,
        atb.ACTIVATION_SWIGLU_FORWARD: swiglu,
    }
    for kind, formula in formulas.items():
        holds(atb.ActivationParam(kind, scale=0.6), formula, x)
    holds(atb.ActivationParam(atb.ACTIVATION_GELU, gelu_mode=1), lambda x: x / 2 * (1 + (x / 2**0.5).erf()), x)
    backward = atb.ActivationParam(atb.ACTIVATION_SWIGLU_BACKWARD)
    holds(backward, lambda dy, x: torch.autograd.functional.vjp(swiglu, x, dy)[1], dy, x)


@every_float
@pytest.mark.parametrize(("coeff", "cos_format"), [(2, 0), (4, 0), (16, 0), (2, 1)])
def test_rope(dtype, coeff, cos_format):
    chunk, columns = 16 // coeff, torch.arange(16)
    signs = torch.where(columns // chunk % 2 == 0, -1, 1)

    def formula(q, k, cos, sin, _):
        heads = [x.view(5, -1, 16) for x in (q, k)]
        cos, sin = (table[[0, 1, 0, 1, 2]] if cos_format else table for table in (cos, sin))
        return [(x * cos[:, None] + signs * x[..., columns - signs * chunk] * sin[:, None]).flatten(1) for x in heads]

    holds(atb.RopeParam(coeff, cos_format), formula, *make(dtype, (5, 48), (5, 16), (5, 16), (5, 16)), ints([2, 3]))


@every_float
def test_shapes(dtype):
    x, y = make(dtype, (3, 4, 6), (3, 4, 2))
    holds(atb.SoftmaxParam([1, 2]), lambda x: x.exp() / x.exp().sum((1, 2), keepdim=True), x)
    holds(atb.SplitParam(-1, 3), lambda x: (x[..., :2], x[..., 2:4], x[..., 4:]), x)
    holds(atb.SplitParam(1, 2, [1, 3]), lambda x: (x[:, :1], x[:, 1:]), x)
    holds(atb.ConcatParam(-1), lambda *parts: torch.cat(parts, 2), x, y)
    holds(atb.TransposeParam([2, 0, 1]), lambda x: torch.einsum("abc->cab", x), x)
    holds(atb.SliceParam([1, 0, -4], [-1, 2, 3]), lambda x: x[1:, :2, 2:5], x)
    holds(atb.GatherParam(1), lambda x, i: x[:, i], x, ints([[3, 0], [0, 1]]))
    holds(atb.GatherParam(2, 1), lambda x, i: torch.stack([x[b][:, i[b]] for b in range(3)]), x, ints([[5], [0], [2]]))
    places = 3 + 7 * torch.arange(5)[:, None] + 2 * torch.arange(4)
    holds(atb.AsStridedParam([5, 4], [7, 2], [3]), lambda x: x.flatten()[places], x.mT[1:])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int32])
def test_reductions_and_selections(dtype):
    x, y = ((randn(3, 4, 60) * 9).to(dtype) for _ in "xy")
    exact, flags = x.double().numpy(), (randn(4, 1) > 0).to(torch.int8)
    pairs = [
        (forward(atb.ReduceParam("reduce_max", [0, 2]), x), exact.max((0, 2))),
        (forward(atb.ReduceParam("reduce_min", [1]), x), exact.min(1)),
        (forward(atb.ReduceParam("reduce_sum", [2, 1]), x), exact.sum((1, 2))),
        (forward(atb.CumsumParam([2]), x), exact @ np.triu(np.ones((60, 60)))),
        (forward(atb.WhereParam(), flags, x, y), exact * flags.numpy() + y.double().numpy() * (1 - flags.numpy())),
        (forward(atb.FillParam(value=[-3]), x, flags), exact * (1 - flags.numpy()) - 3 * flags.numpy()),
    ]
    for [result], truth in pairs:
        assert result.dtype == dtype
        assert_close(result, torch.from_numpy(truth))


def test_fill_without_inputs_gives_a_new_tensor_each_time():
    operation = atb.Operation(atb.FillParam(False, [1.5], [2, 3]))
    operation.forward([])[0].zero_()
    torch.testing.assert_close(operation.forward([]), [torch.full((2, 3), 1.5, dtype=torch.float16)])

    builder = atb.Builder()
    x, filled = builder.add_input("x"), builder.add_node([], operation).get_output(0)
    builder.mark_output(builder.add_node([x, filled], atb.ElewiseParam("elewise_add")).get_output(0))
    assert builder.build().forward([torch.ones(3).half()])[0].tolist() == [[2.5] * 3] * 2


@pytest.mark.parametrize("out", [atb.ACL_FLOAT16, atb.ACL_BF16])
def test_dynamic_ntk(out):
    positions, inv_freq, owners = [0, 1, 255_999, 7], randn(3, 16).sigmoid(), [0, 2, 2, 2]
    angles = (torch.tensor(positions, dtype=torch.float32)[:, None] * inv_freq[owners]).tile(2).double()
    assert_close(
        forward(atb.DynamicNTKParam(out), ints(positions), inv_freq, ints([1, 0, 3])), (angles.sin(), angles.cos())
    )
    with refused("lengths: expected counts that sum to the 4 positions"):
        forward(atb.DynamicNTKParam(out), ints(positions), inv_freq, ints([1, 1, 1]))


def test_reads_and_values_out_of_range_are_refused():
    with refused("the 13 values that size, stride and offset reach"):
        forward(atb.AsStridedParam([3, 4], [4, 1], [1]), randn(3, 4))
    with refused("value: expected a number that int32 holds"):
        forward(atb.FillParam(value=[math.inf]), ints([1]), ints([1], torch.int8))
    with refused("values along the axes"):
        forward(atb.ReduceParam("reduce_max", [0]), randn(0, 2))


INT8 = {"quant_type": atb.QUANT_INT8}


@pytest.mark.parametrize(
    ("param", "name"),
    [
        (atb.LinearSparseParam(), "LinearSparse"),
        (atb.RelayAttentionParam(8, mask_type=1), "MASK_TYPE_NORM"),
        (atb.MultiLatentAttentionParam(8), "cache_mode: KVCACHE"),
        (atb.MlaPreprocessParam(quant_mode=3), "quant_mode: UNQUANT"),
        (atb.ReshapeAndCacheParam(1, 2), "compress_type: COMPRESS_TYPE_KVHEAD"),
        (atb.RmsNormParam(1, {"dynamic_quant_type": 2}), "DYNAMIC_QUANT_ASYMMETRIC"),
        (atb.LinearParam(out_data_type=atb.ACL_INT8), "out_data_type: ACL_INT8"),
        (atb.LinearParam(has_bias=False, out_data_type=1, en_accum=True), "en_accum: True"),
        (atb.RmsNormParam(1, {"quant_type": atb.QUANT_INT4}), "quant_type: QUANT_INT4"),
        (atb.RmsNormParam(1, {**INT8, "dynamic_quant_type": 2}), "DYNAMIC_QUANT_ASYMMETRIC"),
        (atb.RmsNormParam(1, {**INT8, "model_type": 1}), "model_type: GEMMA_MODEL"),
        (atb.RmsNormParam(2, pre_norm_param={**INT8, "has_bias": True}), "has_bias: True"),
        (atb.LayerNormParam(2, pre_norm_param=INT8), "quant_type: QUANT_INT8"),
        (atb.ElewiseParam(19, {"asymmetric": True}), "asymmetric: True"),
        (atb.ActivationParam(atb.ACTIVATION_MAX), "ACTIVATION_MAX"),
        (atb.CumsumParam([0], exclusive=True), "exclusive: True"),
        (atb.CumsumParam([0], reverse=True), "reverse: True"),
        (atb.TopkToppSamplingParam(-1), "SAMPLING_UNDEFINED"),
        (atb.DynamicNTKParam(), "ACL_DT_UNDEFINED"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_refused_by_name(param, name):
    with refused(f"{type(param).__name__}: .*{name} is not supported"):
        atb.Operation(param)
