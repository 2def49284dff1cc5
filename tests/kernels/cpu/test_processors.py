"""Which processor is chosen, and what happens when its instructions give wrong results."""

from dataclasses import replace
from unittest import mock

import pytest

from atb_py.kernels.cpu import isa
from atb_py.kernels.cpu.backend import CpuBackend
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.linear.linear import LinearTiling
from atb_py.tiling.processors import PROCESSORS

from helpers import refused


@pytest.fixture(autouse=True)
def no_choice_is_forced(monkeypatch):
    monkeypatch.delenv("ATB_CPU_ISA", raising=False)


def breaking(*names):
    """These processors read the first row of x for every row. Their plain twins stay right."""
    tile = LinearTiling.tile

    def wrong(tiling, platform):
        right, processor = tile(tiling, platform), platform.processor
        first_row = TensorSpec(right.x.shape, right.x.dtype, (0, 0, 1))
        return replace(right, x=first_row) if processor.name in names and not processor.plain else right

    return mock.patch.object(LinearTiling, "tile", wrong)


@pytest.mark.filterwarnings("error")
def test_the_best_is_chosen_and_passes_its_check():
    assert CpuBackend().processor == max(isa.available(), key=PROCESSORS.index)


def test_a_wrong_processor_gives_way_to_the_next():
    best = isa.available()[0]
    with (
        mock.patch.object(isa, "available", return_value=[replace(best, name="faulty"), best]),
        breaking("faulty"),
        pytest.warns(UserWarning, match="the faulty kernels get FLOAT32 by BFLOAT1. wrong"),
    ):
        assert CpuBackend().processor == best


def test_with_none_right_nothing_runs():
    with breaking(*(p.name for p in PROCESSORS)), pytest.warns(UserWarning, match="wrong"), refused("no kernels"):
        CpuBackend()


def test_an_unknown_name_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setenv("ATB_CPU_ISA", "mmx")
    with refused(f"ATB_CPU_ISA: expected one of {isa.available()[0].name}, .*plain, plain-amx on this CPU, got 'mmx'"):
        CpuBackend()
