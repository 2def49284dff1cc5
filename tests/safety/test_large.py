"""Offsets and counts past 32 bits."""

import mmap
from dataclasses import dataclass

import pytest
import torch

import atb_py as atb
from atb_py.check.case import Tensors
from atb_py.check.compare import worst_error

from helpers import assert_close, every_group, randn

_MAP_NORESERVE = 0x4000  # Linux's; Python names it only from 3.13 on


@dataclass
class FarApart(Tensors):
    """One axis spans more than 2^32 elements. Only the pages that hold values ever exist."""

    which: int = 0

    def place(self, values):
        values = values.contiguous()
        axes = [axis for axis, size in enumerate(values.shape) if size > 1]
        axis = (axes[:-1] or axes or [None])[self.which]
        if axis is None or not values.numel() or values.shape[axis] > 2000:
            return values
        strides = list(values.stride())
        strides[axis] = max(2**32 // (values.shape[axis] - 1) + 1, values.numel())
        size = (strides[axis] * (values.shape[axis] - 1) + values.numel()) * values.element_size()
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        return torch.frombuffer(memory, dtype=values.dtype).as_strided(values.shape, strides).copy_(values)


@every_group
@pytest.mark.parametrize("which", [0, -1], ids=["outer", "inner"])
def test_offsets_past_32_bits(group, which):
    cases = group.make(FarApart(group.dtypes[-1], torch.device("cpu"), which=which))
    assert [case.name for case in cases if worst_error(case) > 1] == []


ROWS, WIDTH = 2**15 + 3, 2**16
SOME = [0, ROWS // 2, 2**15 - 1, 2**15, ROWS - 1]


def windows(dtype):
    """More than 2^31 elements in little memory: each row starts one value after the last."""
    return (randn(ROWS + WIDTH) * 20).to(dtype).as_strided((ROWS, WIDTH), (1, 1))


def test_a_copy_of_more_than_2_to_the_31_elements():
    x = windows(torch.int8)
    copy = atb.concat([x])
    assert copy.numel() > 2**31
    assert torch.equal(copy[SOME], x[SOME])
    assert torch.equal(atb.gather(copy, torch.tensor(SOME)), x[SOME])
    assert torch.equal(atb.gather(copy.view(-1), torch.tensor([copy.numel() - 1])), x[-1, -1:])


def test_arithmetic_on_more_than_2_to_the_31_elements():
    x = windows(torch.bfloat16)
    out = atb.elewise(x, x[0], "add")
    assert_close(out[SOME], x[SOME].double() + x[0])
    assert_close(atb.rms_norm(x, out=out)[SOME], torch.nn.functional.rms_norm(x[SOME].double(), [WIDTH]))
