"""Random chains round projections, with only their end returned, so that every fusion is free to act."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

import atb_py as atb

SEEDS = int(os.environ.get("ATB_RANDOM_PROGRAMS", 150))
WIDTH = 8
_generator = torch.Generator().manual_seed(0)
WEIGHTS = torch.randint(-1, 2, (3, 2 * WIDTH, WIDTH), generator=_generator).float()
ROW = torch.randint(-3, 4, (WIDTH,), generator=_generator).float()


def project(a, n, width=WIDTH):
    return F.linear(a, WEIGHTS[n, :width])


# Each takes two tensors and a number below 3. They keep to numbers that fp32 holds exactly, so a comparison is stable.
EXACT = [
    *[lambda a, b, n: project(a, n)] * 6,
    lambda a, b, n: F.linear(a, WEIGHTS[n, :WIDTH], ROW),
    lambda a, b, n: (y := project(a, n, 2 * WIDTH))[..., :WIDTH].relu() - y[..., WIDTH:],
    lambda a, b, n: (y := project(a, n, 2 * WIDTH))[..., 1::2].clamp(-2, 2) * (y[..., ::2] + n),
    lambda a, b, n: (project(a, n).clamp(-2, 2) + n) * project(a, n - 1),
    lambda a, b, n: a + b,
    lambda a, b, n: b - a,
    lambda a, b, n: a + ROW,
    lambda a, b, n: a + b[..., :1],
    lambda a, b, n: a.clamp(-3, 3) * b,
    lambda a, b, n: n - a / 2,
    lambda a, b, n: a.floor(),
    lambda a, b, n: torch.where(a > n, a, b),
    lambda a, b, n: a.masked_fill(b == 0, n),
    lambda a, b, n: a.bool() * b,
    lambda a, b, n: ((a > 0) + (b > n)) + a,
    lambda a, b, n: (a / 4).to((torch.int32, torch.int64, torch.bool)[n]) + b,
    lambda a, b, n: (a * 37).to((torch.bfloat16, torch.half, torch.bfloat16)[n]).float().clamp(-999, 999) - b,
    lambda a, b, n: a.add(b).add_(n),
    lambda a, b, n: torch.cat([a[..., 4:], b[..., :4]], -1),
]
# At most two of these follow.
SMOOTH = [
    lambda a, b, n: a.sigmoid(),
    lambda a, b, n: (a.abs() + b.abs()).log(),
    lambda a, b, n: a / (b.abs() + a.abs()),
    lambda a, b, n: F.silu(project(a, n)) * project(a, n - 1),
    lambda a, b, n: F.rms_norm(a + b, [WIDTH], ROW, eps=n),
    lambda a, b, n: F.rms_norm(a, [WIDTH], eps=1.0) + b,
    lambda a, b, n: F.layer_norm(a + b, [WIDTH], ROW, ROW, eps=1.0),
    lambda a, b, n: a * torch.rsqrt(a.pow(2).mean(-1, keepdim=True) + 1) * ROW,
    lambda a, b, n: a * b.cos() + torch.cat([-a[..., 4:], a[..., :4]], -1) * b.sin(),
    lambda a, b, n: (a.tanh() @ b.tanh().mT * (n - 1)).softmax(-1) @ b,
]
ENDS = [
    lambda y, mask: y,
    lambda y, mask: (y * mask[..., None]).sum(1),
    lambda y, mask: y.masked_fill(mask[..., None] == 0, -9).amax(1),
    lambda y, mask: y[:, 0],
    lambda y, mask: atb.pad(y, torch.tensor([1, 0, len(y) - 1])),
]


def chain_of(seed):
    choose = random.Random(seed)
    steps = choose.choices(EXACT, k=choose.randint(1, 4)) + choose.choices(SMOOTH, k=choose.randint(0, 2))
    program = [(step, choose.randrange(3), choose.randrange(3)) for step in steps]
    end = choose.choice(ENDS)

    def chain(x, mask):
        values = [x[:, 0] if end is ENDS[-1] else x]
        for step, other, n in program:
            values.append(step(values[-1], values[~(other % len(values))], n))
        return end(values[-1], mask)

    return chain


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_chain(seed):
    chain, generator = chain_of(seed), torch.Generator().manual_seed(seed)
    graph = atb.graph(chain)
    for batch, tokens in ((3, 4), (2, 5)):
        x = torch.randint(-4, 5, (batch, tokens, WIDTH), generator=generator).float()
        mask = (torch.arange(tokens) <= torch.arange(batch)[:, None]).long()
        ours, theirs = graph(x, mask), chain(x, mask)
        finite = theirs.isfinite()  # a NaN in skipped padding does not come through
        scale = max(theirs.nan_to_num(0, 0, 0).abs().max(), 1)
        torch.testing.assert_close(ours[finite], theirs[finite], rtol=0, atol=2**-12 * float(scale))
