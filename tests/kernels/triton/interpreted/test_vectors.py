"""The kernels that read whole vectors of tensors whose sizes or strides do not line up with them."""

from itertools import permutations

import pytest
import torch

import atb_py as atb

from helpers import assert_close, ints, randn


@pytest.mark.parametrize("length", [1, 8, 13, 2048, 2051, 2056])
def test_a_flat_tensor_of_any_length(length):
    x, y = randn(length), randn(length)
    assert_close(atb.trig(x)[0], x.double().sin())
    assert torch.equal(atb.graph(lambda x, y: torch.cat([x * y, y]))(x, y), torch.cat([x * y, y]))


@pytest.mark.parametrize("shape", [(8, 3, 72), (9, 4, 70)])
@pytest.mark.parametrize("order", [*permutations(range(3))])
def test_any_transpose_is_read_and_written(shape, order):
    def both(x, y, place):
        place.permute(order).copy_(y)
        return x.permute(order) + y, x.permute(order).contiguous()

    x, y, place = randn(*shape), randn(*[shape[axis] for axis in order]), torch.zeros(shape)
    for ours, truth in zip(atb.graph(both)(x, y, place), both(x, y, torch.zeros(shape)), strict=True):
        assert torch.equal(ours, truth)
    assert torch.equal(place.permute(order), y)


def test_unpad_of_rows_that_begin_within_a_vector():
    ids, lengths = torch.arange(1, 4 * 523 + 1).view(4, 523)[:, :517], [517, 2, 0, 511]
    padding = (517 - ints(lengths)).cumsum(0).int()[:, None]
    joined = torch.cat([row[:length] for row, length in zip(ids, lengths, strict=True)])
    assert torch.equal(atb.unpad(ids, padding, ints([[len(joined)]]), ints(lengths))[0][0, : len(joined)], joined)
