"""What an op, or a Backend, turns its work into launches with."""

from collections.abc import Callable
from typing import Protocol, TypeVar, overload

from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Tiling
from atb_py.tiling.base.view import View

_T = TypeVar("_T")


class Lowering(Protocol):
    """Handed to `Op.lower`. Whatever must copy a tensor adds the launch that does so.

    >>> def lower(self, emit: Lowering, x: View, out: View) -> None:
    ...     emit.copy(emit.reshape(x, *out.shape), out)
    """

    def launch(self, tiling: Tiling) -> None:
        """Adds a kernel launch. The tiling's tensors are views."""

    def call(self, name: str, function: Callable[..., object], *operands: View | None) -> None:
        """Adds a Python call, which gets the operands as torch tensors."""

    def once(self, emit: Callable[..., _T], *arguments: object) -> _T:
        """emit(self, *arguments), or what that gave for an earlier node, unless a view among them is written."""

    def is_given(self, x: View) -> bool:
        """Whether it holds, all through a call, the values that the caller left in it."""

    def temporary(self, spec: TensorSpec) -> View: ...

    def copy(self, x: View, out: View) -> None: ...

    def reshape(self, x: View, *shape: int) -> View: ...

    @overload
    def rows(self, x: View, *shape: int) -> View: ...
    @overload
    def rows(self, x: View | None, *shape: int) -> View | None: ...
    def rows(self, x: View | None, *shape: int) -> View | None:
        """`x`, reshaped if a shape is given, with a unit stride along its last axis."""
