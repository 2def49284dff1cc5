"""The case lists with every tensor and packed weight against an unreadable page, and outputs and the arena poisoned.

A stray access on the guarded side ends the process, and pytest prints where.
"""

import ctypes
import math
import mmap
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

import atb_py as atb
from atb_py.check.case import Tensors
from atb_py.graphs.ir.signature import spec_of
from atb_py.kernels.cpu import memory
from atb_py.kernels.cpu.backend import CpuBackend

from helpers import bits, every_group, on_processor, run_python, tensors_in
from processor_cases import PROCESSOR_NAMES, direct_launches, every_processor_group

PAGE = mmap.PAGESIZE
CPU = torch.device("cpu")
_mprotect = ctypes.CDLL(None).mprotect


class Pages:
    """Gives out memory that ends, or else begins, at a guard page. The rest of its pages is poison."""

    def __init__(self, at_end, poison):
        self._at_end, self._poison, self._margins = at_end, poison, []

    def empty(self, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        mapping = mmap.mmap(-1, size + -size % PAGE + 2 * PAGE)
        pages = torch.frombuffer(mapping, dtype=torch.uint8)
        for guard in (pages[:PAGE], pages[-PAGE:]):
            assert _mprotect(ctypes.c_void_p(guard.data_ptr()), ctypes.c_size_t(PAGE), 0) == 0
        usable = pages[PAGE:-PAGE].fill_(self._poison)
        start = len(usable) - size if self._at_end else 0
        self._margins += [usable[:start], usable[start + size :]]
        # A storage of its own, as the tracer may copy the whole of one.
        own = (
            torch.frombuffer(mapping, dtype=torch.uint8, count=size, offset=PAGE + start)
            if size
            else usable[start:start]
        )
        return own.view(dtype).view(tuple(shape))

    def copy_of(self, tensor):
        whole = with_gaps(tensor)
        return self.empty(whole.shape, whole.dtype).copy_(whole).as_strided(tensor.shape, tensor.stride())

    @contextmanager
    def in_use(self):
        """For all that a plan allocates or holds, and for what a packer reads, which may end where a file does."""
        prepare, launch_once = CpuBackend.prepare, CpuBackend.launch_once

        def prepare_guarded(backend, schedule):
            return prepare(backend, replace(schedule, constants=list(map(self.copy_of, schedule.constants))))

        def launch_guarded(backend, *tiling_and_platform, **tensors):
            copies = {name: self.copy_of(tensor) for name, tensor in tensors.items()}
            memory.thread.arenas.clear()
            launch_once(backend, *tiling_and_platform, **copies)
            for name, tensor in tensors.items():
                with_gaps(tensor).copy_(with_gaps(copies[name]))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(memory, "empty", self.empty)
            patch.setattr(CpuBackend, "prepare", prepare_guarded)
            patch.setattr(CpuBackend, "launch_once", launch_guarded)
            yield

    def margins_are_untouched(self):
        return all((margin == self._poison).all() for margin in self._margins)


def with_gaps(tensor):
    """All the memory from a tensor's first element to its last."""
    return tensor.as_strided([spec_of(tensor).extent // tensor.element_size()], [1])


@dataclass
class GuardedTensors(Tensors):
    pages: Pages = None

    def place(self, values):
        return self.pages.copy_of(super().place(values))


def run_guarded(case):
    """The bits of the results, having checked that no input changed but in the elements that it may write."""
    inputs = [tensor for tensor in case.tensors if tensor is not None]
    before = [with_gaps(tensor).clone() for tensor in inputs]
    written = atb.graph(case.function).setup(case.tensors)._program.written
    memory.thread.arenas.clear()
    results = tensors_in(case.function(*case.tensors))
    for i, (tensor, expected) in enumerate(zip(inputs, before, strict=True)):
        if i in written:
            expected.as_strided(tensor.shape, tensor.stride()).copy_(tensor)
        assert bits(with_gaps(tensor)) == bits(expected), case.name
    return bits([results, inputs])


def assert_guarded(run):
    """What is left unwritten, or is read from beyond a tensor, differs between the two poisons. 0xff is NaN."""
    runs = []
    for pages in (Pages(at_end=True, poison=0xFF), Pages(at_end=False, poison=0x7B)):
        with pages.in_use():
            runs.append(run(pages))
        assert pages.margins_are_untouched()
    assert [name for name in runs[0] if runs[0][name] != runs[1][name]] == []


def run_group(group, dtype, layout, pages):
    return {case.name: run_guarded(case) for case in group.make(GuardedTensors(dtype, CPU, layout, pages))}


@every_group
@pytest.mark.parametrize(("layout", "dtype"), [("dense", 0), ("dense", -1), ("padded", -1)])
def test_every_output_is_written_and_nothing_else(group, layout, dtype):
    assert_guarded(partial(run_group, group, group.dtypes[dtype], layout))


@every_processor_group
@pytest.mark.parametrize("name", PROCESSOR_NAMES)
def test_the_same_for_each_format_and_tile(group, name):
    with on_processor(name):
        assert_guarded(partial(run_group, group, group.dtypes[0], "dense"))


def test_the_same_for_the_kernels_that_no_case_launches():
    assert_guarded(lambda _: {name: bits(result) for name, result, _ in direct_launches()})


def test_a_planted_off_by_one_hits_the_guard():
    run = run_python(f"""
        import runpy, sys
        sys.path[:0] = ["tests/support"]
        import torch, atb_py as atb
        from atb_py.tiling.trig import TrigTiling
        from helpers import planted

        x = runpy.run_path({__file__!r})["Pages"](True, 0).empty([1001], torch.float32)
        with planted(TrigTiling, items=lambda items: items + 1):
            print("launching", flush=True)
            atb.trig(x)
    """)
    assert (run.stdout, run.returncode) == ("launching\n", -11), run.stderr
