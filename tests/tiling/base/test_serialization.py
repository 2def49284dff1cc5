import struct
from dataclasses import dataclass
from typing import Annotated

import torch

import atb_py as atb
from atb_py.tiling.base.headers import tilings
from atb_py.tiling.base.heads import HeadNorm, NormKind
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.struct import WORD, Scratch, Tiling, layout, words
from atb_py.tiling.pad import PadTiling

from helpers import ints, randn


@dataclass(frozen=True, kw_only=True)
class Sample(Tiling):
    x: TensorSpec
    absent: TensorSpec | None = None
    norm: HeadNorm
    sizes: Annotated[tuple[int, ...], 3]
    row: Scratch.Float = 0
    unused: Scratch.Int64 = 0
    flags: Scratch.Byte = 0


def test_each_kind_of_field():
    x, norm = TensorSpec([2, 2**33], "bfloat16", [-1 + 2**40, 1]), HeadNorm(NormKind.RMS, True, 0.1)
    assert Sample(blocks=5, x=x, norm=norm, sizes=(7, -1), row=17, flags=1).to_bytes() == b"".join(
        [
            struct.pack("<4q", 5, 0, 192, 0),
            struct.pack("<4q48x2q48x", DType.BFLOAT16, 2, 2, 2**33, 2**40 - 1, 1),
            bytes(18 * WORD),
            struct.pack("<2qf4x", 2, 1, 0.1),
            struct.pack("<4q", 2, 7, -1, 0),
            struct.pack("<3q", 0, 128, 128),
        ]
    )


def test_a_float_past_fp32_becomes_infinite():
    assert atb.graph(lambda x: x * -1e300)(torch.ones(1)).item() == -torch.inf


def test_every_struct_begins_with_what_the_launch_loop_reads():
    heads = {tuple(field.name for field in layout(kind)[:4]) for kind in tilings()}
    assert heads == {("blocks", "finish_blocks", "scratch", "workspace")}


def test_a_plan_shows_its_tiling_which_holds_sizes_but_no_data():
    pad = atb.graph(atb.pad)
    [first], [second] = (pad.setup([randn(9, 4), ints(lengths)]).launches for lengths in ([2, 3, 4], [9, 0, 0]))
    assert first.tiling == second.tiling
    values = struct.unpack(f"<{words(PadTiling)}q", first.tiling)
    at = {field.name: values[field.offset :] for field in layout(PadTiling)}
    assert (at["items"][0], at["x"][:4], at["out"][2:4]) == (3, (DType.FLOAT32, 2, 9, 4), (3, 4))


def test_equal_nodes_share_one_tiling():
    assert "3 launches, 1 distinct" in atb.graph(lambda x: atb.softmax(atb.softmax(atb.softmax(x)))).explain(randn(4))
