"""How a Backend says that a constant weight is to be held."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from atb_py.errors import expect
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.factors import Decoding
from atb_py.tiling.formats import Format


class Wishes(NamedTuple):
    """What a graph asks for. A Backend grants what pays on its device."""

    bits: int = 0  # to quantize the weights to, if any
    least_bits: int = 0  # that this weight keeps even so
    fast: bool = False  # a product may round its inputs
    compress: bool = False  # the weights come from memory on every call, so that fewer bytes repay some unpacking


_BITS = {None: 0, "int8": 8, "int4": 4}


def bits_of(quantize: object) -> int:
    expect(quantize in tuple(_BITS), "quantize", "'int8', 'int4' or None", repr(quantize))
    return next(bits for name, bits in _BITS.items() if name == quantize)


class Derived(NamedTuple):
    """A tensor made from the weight. `compute` may give less of a vector than `spec` leaves room for."""

    key: Hashable  # equal for equal results, which plans then share
    spec: TensorSpec
    compute: Callable[[Any], torch.Tensor]  # of a tensor, or of a Coded
    undo: Callable[[torch.Tensor], torch.Tensor] | None = None  # gives the weight back, exactly
    opaque: bool = False  # it lies in a library's own layout, so it can be neither copied as bytes nor viewed


class Packing(NamedTuple):
    format: Format
    weight: Derived
    scales: Derived | None = None
    rounds: bool = False  # its product rounds x to bf16
    decoding: Decoding = Decoding()
