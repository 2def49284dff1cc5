"""How a Backend says that a constant weight is to be held."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch

from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.formats import Format


class Wishes(NamedTuple):
    """What a graph asks for. A Backend grants what pays on its device."""

    int8: bool = False
    fast: bool = False  # a product may round its inputs
    compress: bool = False  # the weights come from memory on every call, so that fewer bytes repay some unpacking


class Derived(NamedTuple):
    """A tensor made from the weight. `compute` may give less of a vector than `spec` leaves room for."""

    key: Hashable  # equal for equal results, which plans then share
    spec: TensorSpec
    compute: Callable[[torch.Tensor], torch.Tensor]
    undo: Callable[[torch.Tensor], torch.Tensor] | None = None  # gives the weight back, exactly


class Packing(NamedTuple):
    format: Format
    weight: Derived
    scales: Derived | None = None
    rounds: bool = False  # its product rounds x to bf16
