"""Gating, GroupTopk, FaUpdate and BlockCopy, against their definitions in plain Python."""

import itertools

import pytest
import torch

import atb_py as atb

from helpers import forward, ints


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("k", "count", "int64", "device"), [(3, 9, False, []), (1, 0, False, []), (2, 9, True, [8, 2, 5])]
)
def test_gating(k, count, int64, device):
    ids = torch.randint(8, (48,)).tolist()
    order = sorted((i for i in range(48) if not device or ids[i] in device), key=ids.__getitem__)
    padded = order + [0] * (48 - len(order))
    ends = list(itertools.accumulate(ids.count(e) for e in sorted(device) or range(count)))
    results = forward(atb.GatingParam(k, count, int64, device), ints(ids), ints(range(48)))
    if not count:  # one value, without a meaning
        ends = [results[1].item()]
    valid = [[len(order)]] if device else []
    assert [r.tolist() for r in results] == [[i // k for i in padded], ends, padded, *valid]
    assert results[1].dtype == (torch.int64 if int64 else torch.int32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("flag", "counted"), [("UNDEFINED", 1), ("SUM_MULTI_MAX", 3)])
def test_group_topk_writes_in_place(flag, counted, dtype):
    scores, expected = torch.rand(20, 30).to(dtype), []
    for groups in scores.view(20, 6, 5).tolist():
        best = sorted(range(6), key=lambda g, groups=groups: -sum(sorted(groups[g])[-counted:]))[:2]
        expected.append([score if g in best else 0 for g in range(6) for score in groups[g]])
    [result] = forward(atb.GroupTopkParam(6, 2, flag, 3), scores, ints(range(1024)))
    assert result is scores
    assert scores.tolist() == expected


def test_fa_update_restores_the_whole_attention():
    scores, values = 20 * torch.randn(4, 6, 10, dtype=torch.float64), torch.randn(4, 10, 24, dtype=torch.float64)
    lse, partial = scores.logsumexp(2), scores.softmax(2) @ values
    whole = scores.transpose(0, 1).flatten(1).softmax(1) @ values.flatten(0, 1)
    [merged] = forward(atb.FaUpdateParam(sp=4), lse.float(), partial.float())
    torch.testing.assert_close(merged.double(), whole, atol=2**-14, rtol=2**-14)


def test_block_copy_writes_in_place():
    caches = [torch.randn(7, 128, 2, width).half() for width in (64, 40)]
    expected = [cache[[0, 6, 2, 2, 6, 5, 6]] for cache in caches]
    forward(atb.BlockCopyParam(), *caches, ints([6, 0, 2]), ints([1, 4, 3]), ints([2, 2, 3]))
    assert all(map(torch.equal, caches, expected))


@pytest.mark.parametrize(
    ("src", "dst", "cum_sum", "message"),
    [
        ([4], [1], [1], r"src: expected an index in \[0, 4\)"),
        ([0], [1, -1], [2], r"dst: expected an index in \[0, 4\)"),
        ([0], [1], [2], "cum_sum: expected running totals of at most 1"),
        ([0, 3], [1, 2], [2, 1], "cum_sum: expected running totals"),
        ([0, 3], [1, 1], [1, 2], "dst: expected a block that is named once"),
        ([0, 1], [1, 2], [1, 2], "src: expected a block that is not in dst"),
    ],
)
def test_a_bad_block_copy_writes_nothing(src, dst, cum_sum, message):
    caches = torch.randn(2, 4, 2, 1, 8)
    before = caches.clone()
    with pytest.raises(atb.AtbError, match=message):
        forward(atb.BlockCopyParam(), *caches, ints(src), ints(dst), ints(cum_sum))
    assert torch.equal(caches, before)


@pytest.mark.parametrize(
    ("param", "tensors", "message"),
    [
        (atb.GatingParam(1, 4), (ints([0, 4]), ints([0, 1])), r"experts: expected an index in \[0, 4\)"),
        (atb.GatingParam(1, 4), (ints([0, 1]), ints([1, 0])), "positions: expected 0, counting from 0"),
        (atb.GatingParam(2, 4), (ints([0]), ints([0])), "experts: expected 2 for each token"),
        (atb.GatingParam(2, 0), (), "topk_expert_num"),
        (atb.GatingParam(1, 1025), (), "cum_sum_num"),
        (atb.GatingParam(1, 4, device_expert=[1, 1]), (), "device_expert"),
        (atb.GroupTopkParam(2), (), "k: expected from 1 to group_num"),
        (atb.GroupTopkParam(2, 1), (torch.ones(1, 5), ints([0])), "scores: expected 2 equal groups"),
        (atb.FaUpdateParam(sp=2), (torch.ones(3, 1), torch.ones(3, 1, 8)), r"lse: expected shape \[2, rows\]"),
    ],
)
def test_bad_calls_are_refused(param, tensors, message):
    with pytest.raises(atb.AtbError, match=message):
        forward(param, *tensors)
