"""A packed weight holds the very bits that it was given."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from atb_py.kernels.cpu.packing import packing_as
from atb_py.kernels.devices import backend_for
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.formats import Format

from helpers import bits, randn, seeded


def packed(weight, format, parts=1):
    derived = packing_as(backend_for(weight.device), TensorSpec(weight.shape, format.dtype), format, parts).weight
    data = derived.compute(weight)
    return data, derived.undo(data)


@pytest.mark.parametrize("format", [Format.FLOAT16, Format.BFLOAT16, Format.BFLOAT12])
@settings(seeded, max_examples=30)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(1, 200)),
    parts=st.integers(1, 2),
    wild=st.sampled_from([0, 0.001, 0.02, 1]),
    scale=st.sampled_from([0, 1e-38, 0.02, 1e37]),
)
def test_round_trip(format, shape, parts, wild, scale):
    """A share of the values have random bits, so there are NaNs, infinities and denormals."""
    generator, shape = torch.Generator().manual_seed(0), (shape[0], parts * shape[1], shape[2])
    dtype = torch.float16 if format.dtype == DType.FLOAT16 else torch.bfloat16
    noise = torch.randint(-(2**15), 2**15, shape, generator=generator, dtype=torch.int16)
    usual = (torch.randn(shape, generator=generator) * scale).to(dtype).view(torch.int16)
    weight = torch.where(torch.rand(shape, generator=generator) < wild, noise, usual).view(dtype)
    assert bits(packed(weight, format, parts)[1]) == bits(weight)


def test_usual_weights_take_little_more_than_12_bits():
    weight = randn(256, 2048, dtype=torch.bfloat16, seed=0) / 50
    assert 12 < 8 * len(packed(weight, Format.BFLOAT12)[0]) / weight.numel() < 12.3


@pytest.mark.parametrize("scale", [1e-6, 1e-3, 1, 1e5])
def test_int8_in_groups_is_within_half_a_step(scale):
    weight = randn(32, 256, seed=0) * scale
    spec = TensorSpec(weight.shape, DType.FLOAT32)
    data = packing_as(backend_for(weight.device), spec, Format.CODES8, 1).weight.compute(weight)
    codes = data[: weight.numel()].view(torch.int8).view(-1, 32, 4).transpose(0, 1).flatten(1)
    steps = data[weight.numel() :].view(torch.float16).view(-1, 32).T.double().repeat_interleave(32, 1)
    assert ((codes * steps - weight).abs() <= 0.5001 * steps).all()
