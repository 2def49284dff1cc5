"""Small examples of the five operators, whose results can be worked out on paper."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import atb_py as atb

from helpers import ints, randn


def assert_values(result, values):
    torch.testing.assert_close(result.flatten(), torch.tensor(values).flatten().to(result.dtype), atol=6e-5, rtol=0)


def token(*heads):
    return torch.tensor([[heads]], dtype=torch.float32)


@pytest.mark.parametrize(
    ("rope", "order", "rows"),
    [
        ("interleave", 0, [[-0.3651, 0.7303, -0.5112, 1.7527], [2, 0, 0, 0]]),
        ("half", 0, [[-0.6573, -0.7303, 0.9494, 1.4606], [2, 0, 0, 0]]),
        ("interleave", 1, [[1.2, 1.6, 0, 0], [0.3651, 0.7303, 1.0954, 1.4606]]),
    ],
)
def test_norm_rope_concat_rotates_only_the_rows_that_the_table_has(rope, order, rows):
    main, encoder = token([1, 2, 3, 4]), token([2, 0, 0, 0])
    tables = {"rope_sin": torch.full((1, 4), 0.8), "rope_cos": torch.full((1, 4), 0.6)}
    options = {"norm_type": 3, "norm_added_type": 3, "rope_type": rope, "concat_order": order}
    q, k, v = atb.norm_rope_concat(*[main] * 3, *[encoder] * 3, **tables, **options)
    assert q.shape == (1, 1, 2, 4)
    assert_values(q, rows)
    assert_values(k, rows)
    assert_values(v, [[1, 2, 3, 4], [2, 0, 0, 0]][:: -1 if order else 1])


@pytest.mark.parametrize(
    ("norm_type", "values"),
    [
        (3, [0.6325, 1.2649, 0.8485, 1.1314]),
        (5, [-1.3416, -0.4472, 0.4472, 1.3416]),
        (7, [0.3651, 0.7303, 1.0954, 1.4606]),
        (9, [0.4472, 0.8944, 0.6, 0.8]),
    ],
)
def test_norms_of_two_heads(norm_type, values):
    assert_values(atb.norm_rope_concat(*[token([1, 2], [3, 4])] * 3, norm_type=norm_type)[0], values)


@pytest.mark.parametrize("wrap", [lambda f: f, atb.graph, partial(torch.compile, backend="eager", fullgraph=True)])
def test_norm_types_that_are_left_out_follow_from_the_parameters(wrap):
    def queries(x, weight, bias):
        weights = {"norm_query_weight": weight, "norm_key_weight": weight}
        added = {"norm_added_query_weight": weight, "norm_added_key_weight": weight}
        added |= {"norm_added_query_bias": bias, "norm_added_key_bias": bias}
        return [atb.norm_rope_concat(*[x] * 6, **weights, **added, **types)[0] for types in ({}, {"norm_type": 0})]

    x, weight, bias = randn(1, 3, 1, 4, seed=0), randn(4, seed=1), randn(4, seed=2)
    rms, layer = F.rms_norm(x, [4], weight, 1e-5), F.layer_norm(x, [4], weight, bias)
    expected = [torch.cat([main, layer], 1).transpose(1, 2) for main in (rms, x)]
    torch.testing.assert_close(wrap(queries)(x, weight, bias), expected)


def test_rope_tables_need_a_rope_type():
    x, tables = torch.randn(1, 3, 1, 4), {"rope_sin": torch.ones(3, 4), "rope_cos": torch.ones(3, 4)}
    with pytest.raises(atb.AtbError, match="rope tables need a rope_type"):
        atb.norm_rope_concat(x, x, x, **tables)
    for call in (atb.norm_rope_concat, torch.ops.atb_py.norm_rope_concat):
        assert torch.equal(call(x, x, x, **tables, rope_type=0)[0], x.transpose(1, 2))


def test_mean_and_rstd():
    mean, rstd = atb.norm_rope_concat(*[token([1, 2, 3, 4])] * 3, norm_type=1, is_training=True)[3:5]
    assert mean.shape == rstd.shape == (1, 1, 1, 1)
    assert_values(torch.cat([mean, rstd]), [2.5, 0.8944])


@pytest.mark.parametrize(
    ("y", "values"),
    [
        ([[0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1], [0, 0, -1, 0]], [0, 1.25, 0.5, 2.75]),
        ([[0, 0, 1, 0], [0, 0, 0, 1], [-1, 0, 0, 0], [0, -1, 0, 0]], [-0.25, 0, 1.75, 2.5]),
    ],
)
def test_rope_matrix(y, values):
    tensors = [token([1, 2, 3, 4]), torch.tensor(y), torch.full((1, 4), 0.25), torch.full((1, 4), 0.5)]
    [out] = atb.Operation(atb.RopeMatrixParam()).forward([tensor.bfloat16() for tensor in tensors])
    assert_values(out, values)


def test_trig():
    sin, cos = torch.empty(3), torch.empty(3)
    *_, tan = atb.trig(torch.tensor([0, 0.5, 1]), out=(sin, cos, None))
    assert_values(torch.stack([sin, cos, tan]), [[0, 0.4794, 0.8415], [1, 0.8776, 0.5403], [0, 0.5463, 1.5574]])


def test_colwise_mul_scales_rows():
    result = atb.colwise_mul(torch.tensor([[1 + 1j, 2], [3 - 1j, 1j]]), torch.tensor([2j, 1 - 1j]))
    assert result.tolist() == [[-2 + 2j, 4j], [2 - 4j, 1 + 1j]]


@pytest.mark.parametrize(
    ("lengths", "rows"),
    [([2, 3], [[2, 3], [8, 9]]), ([2, 0, 3], [[2, 3], [0, 0], [8, 9]]), ([0, 5], [[0, 0], [8, 9]])],
)
def test_pad(lengths, rows):
    assert atb.pad(torch.arange(10.0).view(5, 2).half(), ints(lengths)[:, None]).tolist() == rows


def test_unpad():
    ids = torch.tensor([[7, 8, 0], [4, 0, 0], [1, 2, 3]])
    packed, before, offsets = atb.unpad(ids, ints([[1], [3], [3]]), torch.tensor([[6]]), ints([[2], [1], [3]]))
    assert packed.tolist() == [[7, 8, 4, 1, 2, 3, 0, 0, 0]]
    assert before.tolist() == [[0], [1], [3]]
    assert offsets.tolist() == [[0, 0, 1, 3, 3, 3, 0, 0, 0]]
