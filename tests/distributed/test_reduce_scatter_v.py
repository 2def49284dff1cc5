"""Uneven shares, one of them empty."""

import torch

import atb_py as atb

from helpers import assert_close, ints, randn, refused


def test_each_rank_gets_its_share(on_ranks):
    xs, counts, starts = randn(3, 5, 4, dtype=torch.float16), [12, 0, 6], [8, 0, 1]

    def work(rank):
        operation = atb.Operation(atb.ReduceScatterVParam(rank, 3))
        layout = [ints(values, torch.int64) for values in (counts, starts, [counts[rank]])]
        with refused(
            "counts: expected from 0 to the 4 elements" if counts[rank] else "displacements: expected a start"
        ):
            operation.forward([xs[rank], layout[0], layout[1] - 9, layout[2], torch.empty(1)])
        return operation.forward([xs[rank], *layout, torch.empty(3)])[0]

    total = xs.double().sum(0).flatten()
    for result, count, start in zip(on_ranks(3, work), counts, starts, strict=True):
        assert_close(result, torch.cat([total[start : start + count], torch.zeros(12 - count)]).view(3, 4))
