"""Before a processor's own instructions are trusted, they must give what their plain twins give."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from atb_py.kernels.backend import Backend
from atb_py.kernels.cpu.packing import packing_as
from atb_py.kernels.packing import Packing
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.formats import Format
from atb_py.tiling.linear.linear import LinearTiling
from atb_py.tiling.processors import Dot, Processor

_COLUMNS, _DEPTH = 96, 64
_ROWS = (1, 3, 29)  # several streams, a small tile, and large ones over an unpacked panel
_SLACK = 1e-4  # the order and the rounding of additions may differ, and nothing else


def formats_of(processor: Processor) -> Iterator[tuple[Format, bool]]:
    """With whether the product is fast, enough formats to reach each of the processor's dot products."""
    seen = set[Dot]()
    for bits, fast in itertools.product((0, 8, 4), (False, True)):
        format = processor.weight_format(DType.BFLOAT16, bits=bits, fast=fast, compress=True)
        if (dot := processor.multiplier(DType.FLOAT32, format, fast=fast).dot) not in seen:
            seen.add(dot)
            yield format, fast


def first_difference(backend: Backend, processor: Processor) -> str | None:
    """Names a product that the processor gets wrong, if there is one."""
    random = np.random.default_rng(0)
    x, weight = (torch.from_numpy(random.standard_normal((n, _DEPTH), np.float32)) for n in (max(_ROWS), _COLUMNS))
    twin = replace(processor, plain=True)
    for format, fast in formats_of(processor):
        packing = packing_as(backend, TensorSpec(weight.shape, DType.BFLOAT16), format, 1)
        product = partial(_product, backend, packing.weight.compute(weight.bfloat16()), packing, fast)
        truth = product(twin, x)
        for rows in _ROWS:
            error = np.abs(product(processor, x[:rows]) - truth[:rows]).max()
            if not error <= _SLACK * np.abs(truth).max():
                return f"{processor.multiplier(DType.FLOAT32, format, fast=fast).dot.name} by {format.name}"
    return None


def _product(
    backend: Backend, weight: torch.Tensor, packing: Packing, fast: bool, processor: Processor, x: torch.Tensor
) -> np.ndarray:
    out = np.empty((len(x), _COLUMNS), np.float32)
    tensors = {"x": x[None], "weight": weight, "out": torch.from_numpy(out[None])}
    specs = {name: TensorSpec(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    tiling = LinearTiling(
        x=specs["x"],
        weight=specs["weight"],
        out=specs["out"],
        depth=_DEPTH,
        format=packing.format,
        decoding=packing.decoding,
        fast=fast,
    )
    backend.launch_once(tiling, replace(backend.platform(), cores=1, processor=processor), **tensors)
    return out
