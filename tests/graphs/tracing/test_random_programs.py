"""Random torch programs, of mixed dtypes, empty axes, views and writes, give what eager torch gives."""

import os
import random

import pytest
import torch

import atb_py as atb

SEEDS = int(os.environ.get("ATB_RANDOM_PROGRAMS", 100))
DTYPES = (torch.float32, torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool, torch.bfloat16, torch.half)
STEPS_IN_A_PROGRAM = 7


def exact(x):
    """Fusion may drop a 16-bit rounding, so arithmetic stays among numbers that every dtype holds."""
    return x.clamp(-8, 8).floor() if x.is_floating_point() else x


# Each takes two tensors, an axis of the first and a small number.
STEPS = [
    lambda a, b, axis, n: exact(a + b),
    lambda a, b, axis, n: exact(a * b),
    lambda a, b, axis, n: exact(torch.sub(a, b, alpha=n)),
    lambda a, b, axis, n: exact(a * 0.5 + n),
    lambda a, b, axis, n: exact(a * a.shape[axis]),
    lambda a, b, axis, n: exact(a / 2),
    lambda a, b, axis, n: a // (n + 1),
    lambda a, b, axis, n: a % (n + 2),
    lambda a, b, axis, n: -a,
    lambda a, b, axis, n: ~a,
    lambda a, b, axis, n: a & b,
    lambda a, b, axis, n: a ^ b,
    lambda a, b, axis, n: a >= b,
    lambda a, b, axis, n: a != n,
    lambda a, b, axis, n: torch.maximum(a, b),
    lambda a, b, axis, n: torch.where(a > 0, a, b),
    lambda a, b, axis, n: a.masked_fill(b > 0, n),
    lambda a, b, axis, n: a.abs().clamp(max=8).to(b.dtype),
    lambda a, b, axis, n: exact(a.sum(axis, keepdim=n > 1)),
    lambda a, b, axis, n: exact(a.cumsum(axis)),
    lambda a, b, axis, n: a.amax(axis),
    lambda a, b, axis, n: a.argmin(axis),
    lambda a, b, axis, n: a.any(axis),
    lambda a, b, axis, n: a.sort(axis).values,
    lambda a, b, axis, n: exact(a.clamp(-2, 2).float() @ b.clamp(-2, 2).float().mT),
    lambda a, b, axis, n: a.transpose(axis, -1),
    lambda a, b, axis, n: a.flatten(axis),
    lambda a, b, axis, n: a.reshape(b.shape),
    lambda a, b, axis, n: a.contiguous(),
    lambda a, b, axis, n: a.clone(),
    lambda a, b, axis, n: a.unsqueeze(axis),
    lambda a, b, axis, n: a.squeeze(axis),
    lambda a, b, axis, n: a.expand(n, *a.shape),
    lambda a, b, axis, n: a.select(axis, -1),
    lambda a, b, axis, n: a[n:],
    lambda a, b, axis, n: a[..., :: n + 1],
    lambda a, b, axis, n: a[: len(a) // 2],
    lambda a, b, axis, n: a[b.long() % 2 - 1],
    lambda a, b, axis, n: a[torch.arange(a.shape[0])[:, None], torch.arange(n, a.shape[1])],
    lambda a, b, axis, n: a.gather(axis, (a > 0).long()),
    lambda a, b, axis, n: a.unfold(axis, 2, n + 1),
    lambda a, b, axis, n: a.flip(axis),
    lambda a, b, axis, n: a.roll(n - 1, axis),
    lambda a, b, axis, n: a.tril(n - 1),
    lambda a, b, axis, n: torch.cat([a, b], axis),
    lambda a, b, axis, n: torch.stack([a, a], axis),
    lambda a, b, axis, n: torch.nn.functional.pad(a, (n, 1)),
    lambda a, b, axis, n: a.add_(b > 0),
    lambda a, b, axis, n: a.copy_(b.abs().clamp(max=8)),
    lambda a, b, axis, n: a.masked_fill_(b > 0, n),
    lambda a, b, axis, n: (a.__setitem__(0, n), a)[1],
    lambda a, b, axis, n: (a.__setitem__(b > 0, n), a)[1],
]


def inputs_of(seed, rows, columns):
    """The dtypes and layouts follow from the seed alone."""
    choose, values = random.Random(seed), torch.Generator().manual_seed(seed + rows)
    tensors = []
    for shape in ((rows, columns), (rows, columns), choose.choice([(columns,), (rows, 1), (), (2, rows, columns)])):
        whole = torch.randint(-3, 4, [size + 1 for size in reversed(shape)], generator=values)
        whole = (whole.abs() if (dtype := choose.choice(DTYPES)) == torch.uint8 else whole).to(dtype)
        view = whole[(slice(1, None),) * len(shape)].permute(list(reversed(range(len(shape)))))
        tensors.append(choose.choice([view, view.contiguous()]))
    return tensors


def run(program, tensors):
    values = list(tensors)
    for step, a, b, axis, n in program:
        values.append(STEPS[step](values[a], values[b], axis, n))
    return values[len(tensors) :]


def torch_takes(program, tensors):
    """Torch's results are undefined for a write to elements that repeat, which it does not always refuse."""
    values = list(tensors)
    try:
        for step in program:
            target, version = values[step[1]], values[step[1]]._version
            values += run([step], values)
            if target._version != version and not is_apart(target):
                return False
    except (RuntimeError, IndexError, TypeError):
        return False
    return all(x.ndim <= 5 for x in values)


def is_apart(x):
    places = torch.arange(x.untyped_storage().nbytes() + 1).as_strided(x.shape, x.stride())
    return len(places.unique()) == x.numel()


def program_of(seed, shape):
    choose, program = random.Random(seed), []
    while len(program) < STEPS_IN_A_PROGRAM:
        operands = (choose.randrange(3 + len(program)) for _ in "ab")
        step = (choose.randrange(len(STEPS)), *operands, choose.randint(-2, 1), choose.randrange(3))
        program += [step] if torch_takes([*program, step], inputs_of(seed, *shape)) else []
    return program


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program(seed):
    """The second shape makes the sizes symbolic, and the later ones try that program's guards."""
    shapes = [(3, 4), (5, 2), *random.Random(seed).sample([(1, 3), (4, 1), (0, 3), (2, 0), (4, 4), (1, 1), (6, 5)], 3)]
    program = program_of(seed, shapes[0])
    graph = atb.graph(lambda *tensors: run(program, tensors))
    for shape in shapes:
        if not torch_takes(program, inputs_of(seed, *shape)):
            continue
        ours, theirs = inputs_of(seed, *shape), inputs_of(seed, *shape)
        try:
            results = graph(*ours)
        except atb.AtbError as error:
            if "add .clone()" not in str(error):
                raise
        else:
            torch.testing.assert_close((results, ours), (run(program, theirs), theirs), rtol=0, atol=0)
