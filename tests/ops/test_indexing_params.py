"""ATB's small indexing operations and its norm variants, against torch's own functions."""

import pytest
import torch
from torch.nn import functional

import atb_py as atb

from helpers import assert_close, bits, forward, int8s, ints, randn, refused


def test_index_add_rounds_each_sum_once():
    var, indices, updates = randn(3, 4, 5).bfloat16(), ints([1, 3] * 50), randn(3, 100, 5).bfloat16()
    truth = var.double().index_add(1, indices, updates.double(), alpha=0.5)
    assert forward(atb.IndexAddParam("INDEX_ADD", -2), var, indices, updates, torch.tensor([0.5]).bfloat16())[0] is var
    assert_close(var, truth)
    out = forward(
        atb.IndexAddParam("INDEX_ADD_VALID"), torch.zeros(3, 1), ints([2, 2, 99]), torch.ones(3, 1), ints([2])
    )
    assert out[0].tolist() == [[0], [0], [2]]


def test_writes_in_place_give_nothing():
    x, indices, updates = randn(3, 2, 6), randn(2, 2, 6).argsort()[..., :4], randn(2, 2, 4)
    truth = x.scatter(2, indices, updates).scatter_add(2, indices // 2, updates)
    assert forward(atb.ScatterElementsV2Param(), x, indices, updates) == []
    forward(atb.ScatterElementsV2Param(reduction="ADD"), x, indices // 2, updates)
    assert_close(x, truth)
    truth[1:3, :, 1:5] = updates
    assert forward(atb.SetValueParam([1, 0, 1], [3, 2, 5], [1, 1, 1]), x, updates) == []
    assert_close(x, truth)

    new, cache = int8s(3, 4), int8s(2, 2, 5, 4)
    truth = cache.clone()
    truth[1, 0, 3:5], truth[1, 1, :1] = new[:2], new[2:]
    assert forward(atb.KvCacheParam(), new, ints([1]), cache, ints([5, 1]), ints([2, 1])) == []
    assert torch.equal(cache, truth)


def test_a_write_without_a_result_stays_in_a_graph():
    builder = atb.Builder()
    x, row = builder.add_input("x"), builder.add_input("row")
    builder.add_node([x, row], atb.SetValueParam([1], [2], [1]))
    builder.mark_output(builder.add_node([x], atb.ElewiseParam("ELEWISE_NEG")).get_output(0))
    assert builder.build().forward([torch.ones(3), torch.tensor([5.0])])[0].tolist() == [-1, -5, -1]


def test_a_bad_index_writes_nothing():
    x = randn(2, 3)
    before = bits(x)
    with refused(r"indices: expected an index in \[0, 3\), got 3 at index 3"):
        forward(atb.ScatterElementsV2Param(), x, ints([[0, 1], [2, 3]]), randn(2, 2))
    assert bits(x) == before


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_onehot(axis):
    x = ints([[0, 3, 1], [2, 2, 0]], torch.int64)
    [out] = forward(atb.OnehotParam(axis, 4), x, ints([2**40], torch.int64), ints([-1], torch.int64))
    assert torch.equal(out, torch.where(functional.one_hot(x).movedim(-1, axis) > 0, 2**40, -1))


def test_nonzero_and_repeat():
    indices, count = forward(atb.NonzeroParam(), ints([[0, 5, 0], [2**40, 0, -1]], torch.int64))
    assert (indices.tolist(), count.tolist()) == ([[0, 1, 1, 0, 0, 0], [1, 0, 2, 0, 0, 0]], [3])
    x = randn(2, 1, 3)
    for multiples in ([1, 1, 1], [2, 3, 1, 2], [2] * 8):
        assert torch.equal(forward(atb.RepeatParam(multiples), x)[0], x.repeat(multiples))


@pytest.mark.parametrize(("x", "width"), [(randn(2, 17, 20).half(), 16), (int8s(1, 3, 64), 32)], ids=["fp16", "int8"])
def test_transdata(x, width):
    (batch, m, n), [nz] = x.shape, forward(atb.TransdataParam("ND_TO_FRACTAL_NZ"), x)
    truth = x.new_zeros(batch, -(-n // width), -(-m // 16) * 16, width)
    for j in range(n):
        truth[:, j // width, :m, j % width] = x[..., j]
    assert torch.equal(nz, truth)
    assert torch.equal(forward(atb.TransdataParam("FRACTAL_NZ_TO_ND", [m, n]), nz)[0], x)


def test_norm_variants():
    x, gamma, residual, indices = randn(3, 2, 8).half(), randn(2, 8).half(), randn(5, 8).half(), ints([4, 0, 4])
    assert_close(
        forward(atb.CohereLayerNormParam(0.1), x, gamma), functional.layer_norm(x.double(), [8], eps=0.1) * gamma
    )
    results, total = (
        forward(atb.GatherPreRmsNormParam(0.1), x[:, 0], residual, indices, gamma[:1]),
        x[:, 0].double() + residual[indices],
    )
    assert [result.dtype for result in results] == [torch.float32, torch.float16]
    assert_close(results, [functional.rms_norm(total, [8], gamma[0].double(), 0.1), total])


def test_the_strides_of_a_view_are_held_to_its_own():
    x, gamma, param = randn(3, 2, 8)[:, 1], randn(8), atb.RmsNormWithStrideParam("RMS_NORM_NORM")
    for strides in ([16, 1], [8, 1]):
        assert_close(
            forward(param, x, gamma, ints(strides), ints([8])),
            functional.rms_norm(x.double(), [8], gamma.double(), 1e-5),
        )
    with refused("strides: expected the tensor's own stride, 16, got 4"):
        forward(param, x, gamma, ints([4, 1]), ints([0]))


@pytest.mark.parametrize("kind", [atb.RmsNormParam, atb.LayerNormParam])
def test_a_dynamic_quant_type_alone_changes_nothing(kind):
    inputs = [randn(8), randn(8), randn(8)][: 2 if kind is atb.RmsNormParam else 3]
    assert bits(forward(kind(1, {"dynamic_quant_type": 1}), *inputs)) == bits(forward(kind(1), *inputs))
