"""A pytest plugin (`-p remote --harness COMMAND`) that sends every CPU launch to tests/native/harness.cpp.

Planning, tiling and the comparison with the references stay in this process, so any test can run that way.
"""

import ctypes
import re
import shlex
import struct
import subprocess
from enum import IntEnum

import pytest
import torch

from atb_py.errors import AtbError
from atb_py.kernels.cpu import isa
from atb_py.kernels.cpu.backend import CpuBackend
from atb_py.kernels.cpu.executable import in_order
from atb_py.kernels.schedule import ALIGNMENT, HostTask, run_on_host
from atb_py.tiling.processors import PROCESSORS


class Mode(IntEnum):
    CHECK = 0
    RUN = 1
    AUDIT = 2  # block by block, refusing two that write one byte


class HarnessDied(Exception):
    """Its report is on stderr."""


def _numbers(*values):
    return struct.pack(f"<{len(values)}q", *values)


def _sized(data):
    return _numbers(len(data)) + data


class Harness:
    def __init__(self, command):
        self._command, self._process, self.mode = command, None, Mode.RUN

    def close(self):
        if process := self._process:
            self._process = None
            process.communicate()

    def _read(self, size):
        data = self._process.stdout.read(size)
        if len(data) < size:
            self.close()
            raise HarnessDied
        return data

    def _read_number(self):
        return struct.unpack("<q", self._read(8))[0]

    def launch(self, tiling, pointers, mode):
        """Gives the text of a fault, if there is one."""
        self._process = self._process or subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        regions, places = _regions(pointers, [operand.spec for operand in tiling.operands()])
        request = [_sized(tiling.kernel.encode()), _sized(tiling.to_bytes()), _numbers(mode, len(regions))]
        request += [
            _numbers(start % ALIGNMENT) + _sized(ctypes.string_at(start, end - start)) for start, end in regions
        ]
        request += [_numbers(len(places)), *(_numbers(*place) for place in places)]
        self._process.stdin.write(b"".join(request))
        self._process.stdin.flush()

        argument, expected = (self._read(self._read_number()).decode() for _ in range(2))
        position, value, limit = (self._read_number() for _ in range(3))
        for start, end in regions:
            ctypes.memmove(start, self._read(end - start), end - start)
        return argument and f"{argument}: expected {expected.format(limit)}, got {value} at index {position}"


def _regions(pointers, specs):
    """The stretches of memory that the operands cover, and each operand's stretch and offset."""
    regions, places = [], [(-1, 0)] * len(specs)
    for start, size, i in sorted((pointers[i], spec.extent, i) for i, spec in enumerate(specs) if spec):
        if not regions or start >= regions[-1][1]:
            regions.append([start, start])
        regions[-1][1] = max(regions[-1][1], start + size)
        places[i] = (len(regions) - 1, start - regions[-1][0])
    return regions, places


class _Executable:
    def __init__(self, harness, schedule):
        self._harness, self._schedule, self.workspace_size = harness, schedule, schedule.arena_size

    def run(self, tensors, _workspace):
        schedule = self._schedule
        buffers = [*tensors, torch.full([schedule.arena_size], 255, dtype=torch.uint8), *schedule.constants]
        for step, check_only in in_order(schedule):
            self._launch(step, buffers, Mode.CHECK if check_only else self._harness.mode)

    def _launch(self, step, buffers, mode):
        task = self._schedule.tasks[step.task]
        if isinstance(task, HostTask):
            return run_on_host(self._schedule, step, buffers)
        addresses = [self._schedule.addresses[operand] for operand in step.operands]
        pointers = [buffers[address.buffer].data_ptr() + address.offset for address in addresses]
        if fault := self._harness.launch(task, pointers, mode):
            raise AtbError(f"{step.label}: {fault}")
        return None


def pytest_addoption(parser):
    parser.addoption("--harness", help="the command that starts the harness")


def pytest_configure(config):
    """The processors on offer become those of the harness's library. An emulator has every feature."""
    library, ours = re.search(r"libkernels_(\w+)", config.getoption("harness"))[1], isa.available()
    rows = [p for p in ours if p.library == library] or [p for p in PROCESSORS[::-1] if p.library == library]
    names = isa.load_kernels(ours[0].library)
    isa.available, isa.load_kernels = lambda: rows, lambda _: names


@pytest.fixture(scope="session", autouse=True)
def harness(pytestconfig):
    harness = Harness(shlex.split(pytestconfig.getoption("harness")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuBackend, "prepare", lambda _, schedule: _Executable(harness, schedule))
        yield harness
    harness.close()
