"""Each tiling covers its work exactly once, as seen in what the real kernels write. Needs the harness."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import atb_py as atb
from atb_py.check.case import Case, Tensors
from atb_py.check.compare import worst_error
from atb_py.kernels.cpu import backend, memory
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.norms.softmax import SoftmaxTiling

from helpers import as_new_graph, every_group, planted, poisoned, randn, refused, seeded
from remote import HarnessDied, Mode


@pytest.fixture(autouse=True)
def audit(harness, monkeypatch):
    """The harness refuses a byte that is written twice, and one that is never written stays poison."""
    monkeypatch.setattr(harness, "mode", Mode.AUDIT)
    monkeypatch.setattr(memory, "empty", poisoned)


@every_group
@settings(seeded, max_examples=3)
@given(cores=st.integers(2, 191), local_bytes=st.sampled_from([32 << 10, 192 << 10, 2 << 20]))
@example(cores=1, local_bytes=512 << 10)
@example(cores=192, local_bytes=1 << 20)
def test_on_any_platform(group, cores, local_bytes):
    platform = replace(backend.CpuBackend().platform(), cores=cores, local_bytes=local_bytes)
    # With no floor on a block's work, even small cases are divided as far as they can be.
    with (
        mock.patch.object(backend.CpuBackend, "platform", return_value=platform),
        mock.patch("atb_py.tiling.base.platform._MIN_BLOCK_WORK", 1),
    ):
        cases = map(as_new_graph, group.make(Tensors(group.dtypes[0], torch.device("cpu"))))
        assert [case.name for case in cases if worst_error(case) > 1] == []


def softmax_error(**changes):
    with planted(SoftmaxTiling, **changes):
        return worst_error(as_new_graph(Case("", atb.softmax, randn(6, 5))))


def test_a_planted_gap_is_seen():
    assert softmax_error() <= 1
    assert softmax_error(items=lambda items: items - 1) > 1


def test_a_planted_overlap_is_seen():
    def rows_overlap(out):
        return TensorSpec(out.shape, out.dtype, [out.strides[0] - 1, 1])

    with refused("one writer for each byte"):
        softmax_error(out=rows_overlap, per_block=lambda _: 1, blocks=lambda _: 6)


def test_a_planted_overrun_is_seen(capfd, harness):
    harness.close()  # so that the next one writes to the captured stderr
    with pytest.raises(HarnessDied):
        softmax_error(items=lambda items: items + 1, per_block=lambda items: items + 1)
    assert "AddressSanitizer: heap-buffer-overflow" in capfd.readouterr().err
