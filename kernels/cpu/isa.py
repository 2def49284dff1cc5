"""Finds the processors that this CPU can act as, and loads the kernels compiled for it."""

import os
from pathlib import Path

from atb_py.errors import expect
from atb_py.kernels.cpu import _native
from atb_py.tiling.processors import PROCESSORS, Processor, plain_processor


def _library(isa: str) -> Path:
    return Path(_native.__file__).with_name(f"libkernels_{isa}.so")


def available() -> list[Processor]:
    """Those that this CPU runs and this build has, the fastest first."""
    libraries = [isa for isa in _native.supported_isas() if _library(isa).exists()]
    features = set(_native.processor_features())
    return [p for p in reversed(PROCESSORS) if p.library in libraries and features.issuperset(p.features)]


def candidates() -> list[Processor]:
    """All of those, or the one that ATB_CPU_ISA names."""
    found = available()
    if not (name := os.environ.get("ATB_CPU_ISA", "").lower()):
        return found
    choices = {processor.name: processor for processor in (*found, plain_processor(found[0].library))}
    expect(name in choices, "ATB_CPU_ISA", f"one of {', '.join(choices)} on this CPU", repr(name))
    return [choices[name]]


def load_kernels(isa: str) -> dict[str, object]:
    return _native.load_kernels(str(_library(isa)))
