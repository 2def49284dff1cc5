"""Exchanges between some of the ranks, or with shares of several sizes, some of them empty."""

import torch

import atb_py as atb

from helpers import assert_close, forward, int8s, ints, randn, refused

COUNTS = torch.tensor([[2, 0, 3], [0, 0, 0], [1, 0, 4]])  # from each rank to each


def longs(*lists):
    return [ints(values, torch.int64) for values in lists]


def test_send_and_recv(on_ranks):
    xs = [randn(3, 4, dtype=torch.bfloat16).T, int8s(5), randn(0, 2)]

    def work(rank):
        if rank == 0:
            return [forward(atb.SendParam(0, 3, dest_rank=2, comm_domain="pipe"), x) for x in (xs[1], *xs)]
        if rank == 1:
            return None
        param = atb.RecvParam(2, 3, src_rank=0, comm_domain="pipe")
        with refused(r"room for the int8\[5\] that rank 0 sent"):
            forward(param, torch.empty(4, dtype=torch.int8))
        return [forward(param, torch.empty_like(x))[0] for x in xs]

    sent, _, received = on_ranks(3, work)
    assert sent == [[]] * 4
    assert all(map(torch.equal, received, xs))


def test_all_to_all_and_all_gather(on_ranks):
    xs, starts = randn(3, 4, 2, dtype=torch.float16), [6, 0, 1]

    def work(rank):
        x, send, recv = xs[rank], COUNTS[rank].tolist(), COUNTS[:, rank].tolist()
        places = [sum(recv[i + 1 :]) for i in range(3)]  # the last rank's share comes first
        by_tensors, room = atb.AllToAllVV2Param(rank, 3), torch.empty(9, dtype=torch.int8)
        with refused("rank 1's recv_counts: expected what the ranks send it"):
            forward(by_tensors, x, *longs(send, starts, [1, 0, 0] if rank == 1 else recv, places), room)
        return [
            *forward(atb.AllToAllVParam(rank, 3, 0, send, starts, recv, places), x),
            *forward(by_tensors, x, *longs(send, starts, recv, places), room),
            *forward(atb.AllGatherVParam(rank, 3), x, *longs([[4, 0, 3][rank]], [4, 0, 3], [4, 0, 0]), torch.empty(5)),
        ]

    flat, zeros = xs.flatten(1), torch.zeros(9).half()
    for rank, results in enumerate(on_ranks(3, work)):
        shares = torch.cat([flat[i, starts[rank] :][: COUNTS[i, rank]] for i in (2, 1, 0)])
        gathered = torch.cat([flat[2, :3], zeros[:1], flat[0, :4], zeros[:2]]).view(5, 2)
        assert all(map(torch.equal, results, [shares[None], torch.cat([shares, zeros])[None, :9], gathered]))


def test_a_grid_of_ranks_and_the_int8_modes(on_ranks):
    xs, weights, scale, by_token = int8s(4, 2, 9), int8s(4, 5, 9), 1e-3 * randn(9), randn(4, 2)
    empty, half = torch.empty(0), {"out_data_type": atb.ACL_FLOAT16}

    def work(rank):
        x, weight = xs[rank], weights[rank]
        for inner_is_ag, gathering in ((1, lambda r: [r // 2 * 2, r // 2 * 2 + 1]), (0, lambda r: [r % 2, r % 2 + 2])):
            param = atb.LinearParallelParam(rank=rank, rank_size=4, type=4, two_dim_TP_info={"ag_dim": 2, "rs_dim": 2})
            param.two_dim_TP_info.inner_dim_is_ag = inner_is_ag
            reducing = [r for r in range(4) if gathering(r).index(r) == gathering(rank).index(rank)]
            total = sum(xs[gathering(r)].flatten(0, 1).double() @ weights[r].double().T for r in reducing)
            assert_close(forward(param, x.float(), weight.float()), total.chunk(2)[reducing.index(rank)])

        param = atb.LinearParallelParam(rank=rank, rank_size=4, type="all_gather_linear", quant_type=3, **half)
        truth = xs.flatten(0, 1).double() @ weight.double().T * scale[:5] * by_token.view(8, 1)
        assert_close(forward(param, x, weight, empty, scale[:5], by_token[rank]), truth)
        param.type, param.quant_type = "pure_linear", "QUANT_TYPE_PER_TENSOR"
        assert_close(forward(param, x, weight, ints([7]), scale[:1]), (x.double() @ weight.double().T + 7) * scale[0])
        return forward(atb.AllReduceParam(rank, 4, quant_type=2, **half), x, scale.half(), torch.tensor([3.0]).half())

    for result in on_ranks(4, work):
        assert_close(result, ((xs.double() + 3) * scale.half()).sum(0))
