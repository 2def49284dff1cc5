"""An accelerator cannot refuse an index without waiting for it, so kernels mask it. The interpreter checks bounds."""

import pytest
import torch

import atb_py as atb

from helpers import assert_close, ints, randn

WILD = [-(2**31), -2, 1000, 2**31 - 1]


def test_gather_gives_zeros():
    table = randn(6, 40)
    assert torch.equal(atb.gather(table, ints([5, *WILD])), torch.cat([table[5:], torch.zeros(4, 40)]))


def test_slots_are_skipped():
    caches = torch.zeros(2, 2, 4, 1, 8)
    atb.reshape_and_cache(torch.ones(5, 1, 8), torch.ones(5, 1, 8), *caches, ints([7, *WILD]))
    assert caches[:, 1, 3].all()
    assert caches.sum() == 16


def test_bad_blocks_are_not_copied():
    caches = randn(2, 4, 3, 2, 8)
    expected = caches[:, [0, 0, 2, 3]]
    atb.Operation(atb.BlockCopyParam()).forward(
        [*caches, ints([0, *WILD]), ints([1, *WILD, 2, 3]), ints([5, 6, 7, 7, 99])]
    )
    assert torch.equal(caches, expected)


@pytest.mark.parametrize("wild", WILD)
def test_pad_and_unpad_stay_within_their_tensors(wild):
    x = randn(5, 8)
    assert torch.equal(atb.pad(x, ints([2, wild]))[:2], torch.stack([x[1], torch.zeros(8)]))
    ids = torch.arange(1, 7).view(2, 3)
    packed, _, _ = atb.Operation(atb.UnpadParam()).forward([ids, ints([wild, wild]), ints([[wild]]), ints([wild, 2])])
    assert packed.shape == (1, 6)


@pytest.mark.parametrize("wild", WILD)
@pytest.mark.parametrize("place", ["block_table", "seq_lens", "query_start_loc"])
def test_one_bad_sequence_leaves_the_one_before_it_right(place, wild):
    q, keys, values = randn(3, 2, 16), randn(2, 4, 1, 16), randn(2, 4, 1, 16)
    batch = {"block_table": ints([[0], [1]]), "seq_lens": ints([4, 3]), "query_start_loc": ints([0, 1, 3])}
    batch[place][-1] = wild
    truth = (q[0].double() @ keys[0, :, 0].double().T / 4).softmax(-1) @ values[0, :, 0].double()
    assert_close(atb.paged_attention(q, keys, values, **batch)[0], truth)


@pytest.mark.parametrize("wild", WILD)
@pytest.mark.parametrize("place", ["query_start_loc", "seq_lens", "state_ids"])
def test_one_bad_sequence_leaves_the_other_states_right(place, wild):
    x, inputs, state = randn(3, 8), torch.zeros(3, 1, 8), torch.zeros(3, 1, 8, 8)
    batch = {"query_start_loc": ints([0, 1, 3]), "seq_lens": ints([1, 2]), "state_ids": ints([0, 1])}
    batch[place][-1] = wild
    atb.causal_conv(x, randn(2, 8), inputs, **batch)
    atb.gated_delta_rule(*[x[:, None]] * 3, *torch.zeros(2, 3, 1), *torch.zeros(2, 1), state, **batch)
    assert torch.equal(inputs[0], x[:1])
    assert_close(state[0, 0], torch.outer(x[0] / x[0].norm(), x[0] / 2))
    assert not inputs[2].any()
    assert not state[2].any()
