"""The sanitizer, guard-page and Arm runs are only as good as their lists, so those must launch all that there is."""

from unittest import mock

import pytest
import torch

from atb_py.check.case import Tensors, groups
from atb_py.kernels.cpu import isa
from atb_py.kernels.cpu.executable import CpuExecutable
from atb_py.tiling.base.spec import FLOATS, DType
from atb_py.tiling.formats import Format
from atb_py.tiling.processors import Dot

from helpers import on_processor
from processor_cases import PROCESSOR_GROUPS, direct_launches

NEVER_STORED = {Format.NONE, Format.BFLOAT16_ROWS, Format.INT16, Format.HALVES8}


def launched(groups, then=tuple):
    """The tilings that their cases run."""
    tilings, run = [], CpuExecutable.run

    def noting(executable, *arguments):
        tilings.extend(executable._schedule.tasks)
        run(executable, *arguments)

    with mock.patch.object(CpuExecutable, "run", noting):
        for group in groups:
            for case in group.make(Tensors(group.dtypes[0], torch.device("cpu"))):
                case.function(*case.tensors)
        list(then())
    return tilings


@pytest.fixture(scope="module")
def on_the_twins():
    """They have every format, whatever the machine."""
    with on_processor("plain-amx"):
        return launched(PROCESSOR_GROUPS, direct_launches)


def test_every_kernel(on_the_twins):
    names = {tiling.kernel for tiling in on_the_twins + launched(groups())}
    assert isa.load_kernels(isa.available()[0].library).keys() - names == set()


def test_every_format_is_multiplied_in_both_precisions(on_the_twins):
    met = {(tiling.format, tiling.fast) for tiling in on_the_twins if tiling.kernel == "linear"}
    assert {format for format, _ in met} - NEVER_STORED == set(Format) - NEVER_STORED
    assert {(format, fast) for format, _ in met for fast in (False, True) if format.span} <= met


def test_every_format_of_codes_is_packed_and_read_by_rows(on_the_twins):
    for kernel in ("pack_codes", "embedding"):
        met = {tiling.format for tiling in on_the_twins if tiling.kernel == kernel}
        assert met == {format for format in Format if format.span} - NEVER_STORED


def test_every_cache_and_way_through_attention(on_the_twins):
    tilings = [tiling for tiling in on_the_twins if tiling.kernel == "attention"]
    assert {tiling.k.dtype for tiling in tilings} == {*FLOATS, DType.INT8}
    in_pairs = [tiling for tiling in tilings if tiling.value_multiplier.dot != Dot.FLOAT32]
    assert {tiling.v.dtype for tiling in in_pairs} == {DType.BFLOAT16, DType.INT8}
    assert {(tiling.keys_in_place, tiling.weight_terms) for tiling in in_pairs} >= {(False, 1), (True, 2)}
