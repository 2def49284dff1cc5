"""Each accelerator tiling covers its work exactly once, as seen in what the kernels store."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

import atb_py as atb
from atb_py.check.case import Case
from atb_py.check.compare import worst_error
from atb_py.kernels.devices import backend_for
from atb_py.tiling.norms.softmax import SoftmaxTiling

from helpers import as_new_graph, every_group, poisoned, randn, seeded, small_cases
from simulated import CPU, PLATFORM


@pytest.fixture(autouse=True)
def audit(vendor, monkeypatch):
    """A launch may store to no address twice, and what it never stores to stays poison."""
    store, launch, addresses = InterpreterBuilder.create_masked_store, GridExecutor.__call__, []

    def noting(builder, pointers, values, mask, *rest):
        addresses.extend(pointers.data[np.broadcast_to(mask.data, pointers.data.shape)].tolist())
        return store(builder, pointers, values, mask, *rest)

    def audited(executor, **arguments):
        addresses.clear()
        launch(executor, **arguments)
        assert len(set(addresses)) == len(addresses), "an address is stored to twice"

    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", noting)
    monkeypatch.setattr(GridExecutor, "__call__", audited)
    monkeypatch.setattr(backend_for(CPU), "empty", poisoned)


@every_group
@settings(seeded, max_examples=2)
@given(cores=st.integers(2, 191), place=st.integers(0, 99))
@example(cores=1, place=1)
@example(cores=192, place=2)
def test_on_any_number_of_cores(group, cores, place):
    backend_for(CPU)._platform = replace(PLATFORM, cores=cores, cube_cores=PLATFORM.cube_cores and -(-cores // 2))
    cases = small_cases(group, 100_000)
    assert worst_error(as_new_graph(cases[place % len(cases)])) <= 1


def softmax_error(monkeypatch, spoil):
    tile = SoftmaxTiling.tile_accelerator
    monkeypatch.setattr(SoftmaxTiling, "tile_accelerator", lambda *arguments: spoil(tile(*arguments)))
    return worst_error(as_new_graph(Case("", atb.softmax, randn(20, 500))))


def test_a_planted_gap_is_seen(monkeypatch):
    assert softmax_error(monkeypatch, lambda right: replace(right, blocks=right.blocks - 1)) > 1


def test_a_planted_overlap_is_seen(monkeypatch):
    with pytest.raises(AssertionError, match="stored to twice"):
        softmax_error(monkeypatch, lambda right: replace(right, out=atb.TensorSpec([20, 500], "float32", [499, 1])))
