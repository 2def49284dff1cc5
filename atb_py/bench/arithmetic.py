"""How fast the hardware multiplies, by loops that do nothing else."""

import ctypes
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from atb_py.bench.timing import Trial, best, interleave, repeating

_STEPS = 1 << 20
_MATRIX, _SMALL_MATRIX = 2048, 512
_PRODUCTS = {"fp32": (torch.float32, torch.mm), "bf16": (torch.bfloat16, torch.mm), "int8": (torch.int8, torch._int_mm)}


def multiplying(peers: Path, types: Sequence[str]) -> tuple[str, Trial]:
    """The fastest of these types, and the seconds for one operation in it.

    Our loops use vectors alone. So torch's large product competes, for a matrix unit or until `make bench` builds them.
    """
    # A type that the processor lacks can be very slow, so the choice is made on small matrices.
    fastest = best(interleave({name: _product(name, _SMALL_MATRIX) for name in types}, 5))
    trials = {f"{fastest} matrix rate": _product(fastest, _MATRIX)}
    if (library := peers / "multiply_loop.so").exists():
        trials |= {f"{name} peak": loop for name in types if (loop := own_loop(library, name))}
    name = best(interleave(trials, 3))
    return name, trials[name]


def own_loop(library: Path, name: str) -> Trial | None:
    """That of benchmarks/peers/multiply_loop.cpp, if it has one for the type on this processor."""
    if (loop := getattr(ctypes.CDLL(str(library.absolute())), f"multiply_{name}", None)) is None:
        return None
    loop.argtypes, loop.restype = (ctypes.c_int64, ctypes.c_int), ctypes.c_int64
    run = partial(loop, _STEPS, torch.get_num_threads())
    trial, operations = repeating(run), int(run())
    return lambda: trial() / operations


def _product(name: str, side: int) -> Trial:
    dtype, multiply = _PRODUCTS[name]
    x, weight = torch.randint(-9, 9, (2, side, side)).to(dtype)
    trial = repeating(partial(multiply, x, weight.T))
    return lambda: trial() / (2 * side**3)
