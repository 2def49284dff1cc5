"""Each rank can make every rank's input from its seed, and so knows by itself what an exchange must give."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import atb_py as atb

SIZE = 3
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.int16, torch.int32, torch.int64]
REDUCTIONS = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "prod": torch.prod}


def everyones(*shape, dtype=torch.float32):
    """Whole numbers, small enough for every reduction to be exact in every dtype."""
    return torch.randint(-5, 6, (SIZE, *shape), generator=torch.Generator().manual_seed(0)).to(dtype)


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def run(param, *inputs):
    return atb.Operation(param).forward(inputs)[0]


def same(got, wanted):
    assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def test_every_collective_dtype_and_layout(on_ranks):
    def work(rank):
        inputs = [everyones(6, 9, dtype=dtype) for dtype in DTYPES]
        inputs += [everyones(9, 6).mT, everyones(6, 18)[..., 1::2], everyones(0, 3)]
        for xs in inputs:
            x = xs[rank]
            same(run(atb.AllGatherParam(rank, SIZE), x), xs)
            same(run(atb.BroadcastParam(rank, SIZE, rank_root=1), x), xs[1])
            same(run(atb.AllToAllParam(rank, SIZE), x), xs.tensor_split(SIZE, 1)[rank].flatten(0, 1))
            same(run(atb.AllToAllParam(rank, SIZE, transpose=True), x), xs.tensor_split(SIZE, 2)[rank].flatten(0, 1))
            for name, reduce in REDUCTIONS.items():
                whole = reduce(xs.double(), 0).to(x.dtype)
                same(run(atb.AllReduceParam(rank, SIZE, all_reduce_type=name), x), whole)
                same(run(atb.ReduceScatterParam(rank, SIZE, reduce_type=name), x), whole.tensor_split(SIZE)[rank])
        same(run(atb.AllReduceParam(rank, SIZE), torch.tensor(rank)), torch.tensor(3))
        poisoned = torch.tensor([torch.nan if rank == 1 else 0.0])
        assert run(atb.AllReduceParam(rank, SIZE, all_reduce_type="max"), poisoned).isnan()
        return len(inputs)

    assert on_ranks(SIZE, work) == [10] * SIZE


def test_a_sum_is_rounded_once_and_a_row_does_not_depend_on_its_batch(on_ranks):
    def work(rank):
        xs, total = normal(0, SIZE, 64, 100), atb.AllReduceParam(rank, SIZE)
        same(run(total, xs[rank])[40:41], run(total, xs[rank, 40:41]))
        return run(total, torch.tensor([256, 1, 1], dtype=torch.bfloat16)[rank]).item()

    assert on_ranks(SIZE, work) == [258] * SIZE


def test_linear_parallel(on_ranks):
    xs, weights, residual = normal(0, SIZE, 6, 20), normal(1, SIZE, 7, 20), normal(2, 7)
    products = xs.double() @ weights.double().mT

    def work(rank):
        x, weight = xs[rank], weights[rank]
        truths = {
            "linear_all_reduce": products.sum(0),
            "linear_reduce_scatter": products.sum(0).tensor_split(SIZE)[rank],
            "all_gather_linear": xs.flatten(0, 1).double() @ weight.double().T,
            "pure_linear": products[rank],
        }
        for kind, truth in truths.items():
            param = atb.LinearParallelParam(rank=rank, rank_size=SIZE, type=kind)
            assert_close(run(param, x, weight), truth.float())
            param.trans_weight, param.has_residual = False, True
            assert_close(run(param, x, weight.T, residual), truth.float() + residual)
        keeping = atb.LinearParallelParam(rank=rank, rank_size=SIZE, type="all_gather_linear", keep_intermediate=True)
        return atb.Operation(keeping).forward([x, weight])[1]

    for gathered in on_ranks(SIZE, work):
        same(gathered, xs.flatten(0, 1))


def test_in_a_graph_none_is_dropped_merged_or_reordered(on_ranks):
    def work(rank):
        total, weight = atb.Operation(atb.AllReduceParam(rank, 2)), torch.eye(4) * (rank + 1)

        @atb.graph
        def block(x):
            y = atb.linear(x, weight)
            results = [total.forward([value])[0] for value in (y, y, y + 1)]
            return results[2] if rank else results[0]

        return [block(torch.ones(rows, 4)).unique().item() for rows in (1, 2, 5)]

    assert on_ranks(2, work) == [[3] * 3, [5] * 3]


def test_a_group_of_some_ranks(on_ranks):
    def work(rank):
        group = dist.new_group([1, 2])
        with pytest.raises(atb.AtbError, match=f"rank and rank_size: expected the group's, {rank} of 3, got 0 of 2"):
            run(atb.AllReduceParam(0, 2), torch.ones(1))
        if rank:
            param = atb.BroadcastParam(rank - 1, 2, rank_root=1, hccl_comm=group)
            assert "ProcessGroup" in repr(param)
            return run(param, torch.tensor(rank)).item()
        return "outside"

    assert on_ranks(SIZE, work) == ["outside", 2, 2]


def test_a_rank_that_stops_answering_is_an_error_after_the_time_out(on_ranks):
    def work(rank):
        pids = run(atb.AllGatherParam(rank, 2), torch.tensor(os.getpid()))
        group = dist.new_group()
        group.set_timeout(timedelta(seconds=0.5))
        if rank:
            signal.pause()
        try:
            run(atb.AllReduceParam(rank, 2, hccl_comm=group), torch.ones(4))
        except atb.AtbError as error:
            return str(error)
        finally:
            os.kill(int(pids[1]), signal.SIGKILL)

    message, _ = on_ranks(2, work)
    assert "AllReduce" in message
    assert "Timed out" in message


@pytest.mark.parametrize(
    ("param", "shapes", "message"),
    [
        (atb.AllReduceParam(), [(4,)], "rank_size: expected at least 1"),
        (atb.AllReduceParam(2, 2), [(4,)], r"rank: expected a rank in \[0, 2\)"),
        (atb.BroadcastParam(0, 2, 2), [(4,)], "rank_root"),
        (atb.AllReduceParam(0, 2, all_reduce_type="mean"), [(4,)], "one of sum, max, min, prod"),
        (atb.AllReduceParam(0, 2, quant_type=3), [(4,)], "QUANT_TYPE_MAX is not supported"),
        (atb.AllGatherParam(0, 2, rank_table_file="ranks.json"), [(4,)], "rank_table_file"),
        (atb.AllGatherParam(0, 2, backend="mpi"), [(4,)], "backend"),
        (atb.AllGatherParam(0, 2), [(4,)], "init_process_group"),
        (atb.ReduceScatterParam(0, 2), [(3, 4)], "axis 0 that rank_size, 2, divides"),
        (atb.AllToAllParam(0, 2), [(3,)], "elements that rank_size, 2, divides"),
        (atb.AllToAllParam(0, 2, transpose=True), [(2, 3)], "axis 1"),
        (atb.LinearParallelParam(rank_size=2, type=4), [], r"ag_dim \* rs_dim = rank_size"),
        (atb.SendParam(1, 2), [(4,)], "dest_rank: expected another rank"),
        (atb.AllToAllVParam(0, 2), [(4,)], "send_counts: expected 2 values"),
        (atb.LinearParallelParam(rank_size=2, keep_intermediate=True), [], "keep_intermediate"),
        (atb.LinearParallelParam(rank_size=2), [(2, 3), (4, 5)], "weight"),
    ],
)
def test_refusals(param, shapes, message):
    with pytest.raises(atb.AtbError, match=message):
        run(param, *map(torch.ones, shapes))
