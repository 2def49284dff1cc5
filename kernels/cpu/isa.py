"""Finds the processors that this CPU can act as, and loads the kernels compiled for it."""

import os
from functools import partial
from pathlib import Path

from atb_py.errors import AtbError, expect
from atb_py.extensions import Extension, with_their_kernels
from atb_py.kernels.cpu import _native
from atb_py.tiling.processors import PROCESSORS, Processor, plain_processors

# By name: each kernel's entry, and the fingerprint of the tiling that it was compiled for.
Kernels = dict[str, tuple[object, int]]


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
    choices = {processor.name: processor for processor in (*found, *plain_processors(found[0].library))}
    expect(name in choices, "ATB_CPU_ISA", f"one of {', '.join(choices)} on this CPU", repr(name))
    return [choices[name]]


def load_kernels(isa: str) -> Kernels:
    return with_their_kernels(_load(_library(isa)), partial(_extension_kernels, isa))


def _extension_kernels(isa: str, extension: Extension) -> Kernels:
    built = {path.name: path for folder in extension.folders() for path in folder.glob(_library("*").name)}
    if not built:
        return {}
    wanted = _library(isa).name
    expect(wanted in built, "its kernels", wanted, f"only {', '.join(sorted(built))}")
    return _load(built[wanted])


def _load(path: Path) -> Kernels:
    try:
        return _native.load_kernels(str(path))
    except RuntimeError as error:
        raise AtbError(str(error)) from None
