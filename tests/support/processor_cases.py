"""The cases that differ from processor to processor, which the shipped list cannot hold.

They need a graph's own options or a file's codes, or they go through every height of a tile.
"""

import pytest
import torch
from coded_weights import KINDS, graph_of, quantized

import atb_py as atb
from atb_py.check.case import FLOATS, Case, group
from atb_py.check.cases.attention import paged_cache, paged_latents
from atb_py.check.cases.latent import latent_attention
from atb_py.kernels.cpu import isa
from atb_py.kernels.packing import Wishes
from atb_py.models.checkpoints.schemes import words
from atb_py.ops.attention.scaled_heads import with_scales

from helpers import as_new_graph

# Those that this machine can act as, and the plain twins, which have the formats and the tiles of the others.
PROCESSOR_NAMES = [*(processor.name for processor in isa.available()), "plain", "plain-amx"]

MODES = {
    "fp32": (torch.float32, Wishes()),
    "fp16": (torch.float16, Wishes()),
    "bf16": (torch.bfloat16, Wishes()),
    "bf16 fast": (torch.bfloat16, Wishes(fast=True)),
    "12 bits": (torch.bfloat16, Wishes(compress=True)),
    "12 bits fast": (torch.bfloat16, Wishes(compress=True, fast=True)),
    "int8": (torch.bfloat16, Wishes(bits=8)),
    "int8 fast": (torch.bfloat16, Wishes(bits=8, fast=True)),
}

_COLUMNS, _DEPTH = 100, 72  # as many streams as there can be, and a last panel and a last step that are not whole


def weights_on_the_grid(rows, depth):
    """Values that no format rounds: whole numbers of a unit, with 127 of them somewhere in each group of 32."""
    counts = torch.randint(-127, 128, (rows, depth), generator=torch.Generator().manual_seed(0))
    counts[:, ::32] = torch.where(counts[:, ::32] < 0, -127, 127)
    return counts * 2**-13


def activations_on_the_grid(rows, depth):
    """The same for both int8 and int16: in each group of 32, zeros and one power of two with either sign."""
    generator = torch.Generator().manual_seed(1)
    powers = 2.0 ** torch.randint(-2, 2, (rows, depth), generator=generator).repeat_interleave(32, 1)[:, :depth]
    return torch.randint(-1, 2, (rows, depth), generator=generator) * powers


def _products(t, name, weight, wishes):
    """One row streams its panels, a few unpack them in registers, and many share an unpacked one."""
    graph = graph_of(lambda *xs: [atb.linear(x, weight) for x in xs], **wishes._asdict())
    return Case(name, graph, *(t.floats(activations_on_the_grid(rows, _DEPTH)) for rows in (1, 2, 27)))


@group(torch.float32)
def packed_weights(t):
    weight = weights_on_the_grid(_COLUMNS, _DEPTH)
    for name, (dtype, wishes) in MODES.items():
        yield _products(t, name, weight.to(dtype), wishes)
    nibbles = (weight * 2**13 % 16 - 8) / 256
    nibbles[:, ::32] = -8 / 256
    yield _products(t, "int4", nibbles, Wishes(bits=4, fast=True))


@group(torch.float32)
def coded_weights(t):
    for kind in KINDS:
        for fast in (False, True):
            yield _products(t, f"{kind}, {fast=}", quantized(kind, _COLUMNS, _DEPTH)[0], Wishes(fast=fast))
        table, _ = quantized(kind, 40, _DEPTH)
        yield Case(f"{kind}, rows", atb.graph(lambda rows, table=table: atb.gather(table, rows)), t.ints([39, 0]))


@group(torch.bfloat16)
def fast_attention(t):
    def attend(q, *others):
        return atb.paged_attention(q, *others[:-1], query_start_loc=others[-1], window=140)

    for width in (38, 288):  # a matrix unit takes the values of a wide head, even those in int8
        *floats, table, lengths = paged_cache(t, [150, 21], 16, 1, width)
        kinds = {dtype: [x.to(dtype) for x in floats] for dtype in FLOATS} | {torch.int8: map(with_scales, floats)}
        for dtype, caches in kinds.items():
            tensors = t(21, 2, width, scale=0.5), *map(t.place, caches), table, lengths, t.ints([0, 1, 21])
            yield Case(f"{dtype} heads of {width}", graph_of(attend, fast=True), *tensors)


@group(torch.float32)
def decode_tiles(t):
    def attend(q, *cache):
        return [atb.paged_attention(q[:, :heads], *cache) for heads in range(1, 14)]

    *floats, table, lengths = paged_cache(t, [37], 16, 1, 32)
    for dtype in FLOATS:
        caches = [t.place(x.to(dtype)) for x in floats]
        yield Case(f"{dtype} heads", atb.graph(attend), t(1, 13, 32), *caches, table, lengths)


@group(torch.bfloat16)
def latents(t):
    """A matrix unit multiplies these in a way of its own."""
    return map(as_new_graph, [*paged_latents.make(t), *latent_attention.make(t)])


def direct_launches():
    """A name, a result and its truth, for the kernels that the first call of a plan never launches."""
    flip, x = atb.graph(lambda x: x.flip(0)), torch.arange(37.0)
    flip(x[:5])
    yield "a range of symbolic size, which cannot be a constant", flip(x), x.flip(0)

    data = torch.randint(256, (19, 21, 4), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    yield (
        "a file's codes, transposed",
        words.from_columns(data.view(torch.int32)[..., 0], 8, None),
        data.transpose(0, 1).flatten(1),
    )


PROCESSOR_GROUPS = [packed_weights, coded_weights, fast_attention, decode_tiles, latents]
every_processor_group = pytest.mark.parametrize("group", PROCESSOR_GROUPS, ids=lambda group: group.name)
