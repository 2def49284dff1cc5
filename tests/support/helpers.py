"""What many tests share."""

import os
import struct
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

import atb_py as atb
from atb_py.check.case import Tensors, groups
from atb_py.check.compare import error
from atb_py.graphs.tracing import nesting
from atb_py.kernels.cpu.backend import CpuBackend
from atb_py.kernels.devices import backend_for

# The same examples on every run.
seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))

every_group = pytest.mark.parametrize("group", groups(), ids=lambda group: group.name)


def randn(*shape, dtype=torch.float32, seed=None):
    """Differs from call to call, unless given a seed, but not from run to run."""
    generator = _generator if seed is None else torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(dtype)


_generator = torch.Generator().manual_seed(0)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def int8s(*shape):
    return torch.randint(-128, 128, shape, generator=_generator).to(torch.int8)


def forward(param, *inputs):
    return atb.Operation(param).forward(inputs)


def tensors_in(results):
    tensors = []
    nesting.flatten(results, tensors)
    return tensors


def assert_close(results, truths):
    """Within the contract's tolerance for each result's dtype."""
    pairs = list(zip(tensors_in(results), tensors_in(truths), strict=True))
    assert pairs
    for result, truth in pairs:
        assert error(result, truth.double() if truth.is_floating_point() else truth) <= 1


def bits(results):
    return [t.resolve_conj().flatten().contiguous().view(torch.uint8).numpy().tobytes() for t in tensors_in(results)]


def kernels(operation, *inputs):
    return [launch.kernel for launch in operation.setup(inputs).launches]


def block_counts(launch):
    """The blocks and the finish blocks, with which a tiling's bytes begin."""
    return struct.unpack_from("<2q", launch.tiling)


def refused(pattern):
    return pytest.raises(atb.AtbError, match=pattern)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def on_processor(name):
    """For new graphs only, as a plan keeps the kernels that it was made with."""
    with mock.patch.dict(os.environ, ATB_CPU_ISA=name):
        chosen = CpuBackend()
    with mock.patch.dict(vars(backend_for(torch.device("cpu"))), vars(chosen)):
        yield chosen


def run_python(source):
    """For what may crash or hang."""
    return subprocess.run([sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True, timeout=600)


def poisoned(shape, dtype):
    """A new tensor whose every byte is 0xff, which in any float is NaN."""
    tensor = torch.empty(shape, dtype=dtype)
    tensor.untyped_storage().fill_(0xFF)
    return tensor


def as_new_graph(case):
    """A cached plan would keep its old tiling."""
    function = case.function
    case.function = atb.graph(lambda *tensors: function(*tensors))
    return case


def small_cases(group, most):
    """The group's cases, in its first dtype, whose tensors hold at most so many elements."""
    cases = group.make(Tensors(group.dtypes[0], torch.device("cpu")))
    return [case for case in cases if 0 < sum(x.numel() for x in case.tensors if x is not None) <= most]


def planted(kind, **changes):
    """Makes a tiling wrong, to show that a check can fail. Each change is a function of a field's right value."""
    tile = kind.tile

    def wrong(tiling, platform):
        right = tile(tiling, platform)
        return replace(right, **{name: change(getattr(right, name)) for name, change in changes.items()})

    return mock.patch.object(kind, "tile", wrong)
