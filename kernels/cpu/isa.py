"""Chooses the instruction set, and loads the kernels compiled for it."""

import os
from pathlib import Path

from atb_py.errors import expect
from atb_py.kernels.cpu import _native


def _library(isa: str) -> Path:
    return Path(_native.__file__).with_name(f"libkernels_{isa}.so")


def available() -> list[str]:
    """The instruction sets that this CPU runs and this build has, slowest first."""
    return [isa for isa in _native.supported_isas() if _library(isa).exists()]


def chosen() -> str:
    choices = available()
    isa = os.environ.get("ATB_CPU_ISA", "").lower() or choices[-1]
    expect(isa in choices, "ATB_CPU_ISA", f"one of {', '.join(choices)} on this CPU", repr(isa))
    return isa


def load_kernels(isa: str) -> dict[str, object]:
    return _native.load_kernels(str(_library(isa)))
