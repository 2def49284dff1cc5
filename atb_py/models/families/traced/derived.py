"""A weight that one of our own parts needs, and that is made from one of the checkpoint's."""

from collections.abc import Callable
from typing import NamedTuple

from atb_py.models.stored import Stored
from atb_py.tiling.base.spec import Shape


class Derived(NamedTuple):
    """It becomes a parameter of the part's module."""

    source: str  # within that module
    shape: Shape
    make: Callable[[Stored], Stored]
