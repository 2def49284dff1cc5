"""What an operation declares. Ops are immutable and comparable; users meet them through Params and unit calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch

from atb_py.kernels.lowering import Lowering
from atb_py.tiling.base.spec import DType, Shape, TensorSpec
from atb_py.tiling.base.struct import Tiling
from atb_py.tiling.base.view import View


@dataclass(frozen=True)
class Op:
    """What a node computes: its shape checks, its reference in torch, and its launches.

    The methods take the inputs in order, with None for an absent one. `lower` takes the outputs after them.

    >>> class Double(Op):
    ...     inputs = ("x",)
    ...     def infer(self, x): return [x]
    ...     def reference(self, x): return [2 * wide(x)]
    >>> Double().reference(ones(2))
    [tensor([2., 2.])]
    """

    inputs: ClassVar[tuple[str, ...]]
    optional: ClassVar[tuple[str, ...]] = ()  # the inputs that may be absent
    writes: ClassVar[tuple[str, ...]] = ()  # the inputs written in place; callers get them after the outputs
    kernel: ClassVar[type[Tiling] | None] = None  # on a device that lacks it, the reference runs
    pure: ClassVar[bool] = True  # if not, its nodes keep their order and are never merged, folded or dropped
    only_enqueues: ClassVar[bool] = False  # its reference reads no value on the host, so a device graph may hold it

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def input_names(self) -> tuple[str, ...]:
        return self.inputs

    @property
    def output_count(self) -> int:
        return 1

    def infer(self, *inputs: Any, **_: Any) -> Sequence[TensorSpec]:
        """Checks the inputs' specs, here and nowhere else, and gives those of the outputs."""
        raise NotImplementedError

    def reference(self, *inputs: Any, **_: Any) -> Sequence[torch.Tensor]:
        """The op in plain torch, in fp32 or wider. The caller rounds the results."""
        raise NotImplementedError

    def can_write(self, out: View) -> bool:
        """Whether `lower` could put a result straight there, as into its part of a concatenation."""
        return out.is_dense

    def lower(self, emit: Lowering, *views: Any, **_: Any) -> None:
        """Emits the launches. Outputs are as `can_write` allows; a written input has a unit last stride."""
        raise NotImplementedError


@dataclass(frozen=True)
class ViewOp(Op):
    """An op whose output is its input, seen another way."""

    inputs = ("x",)

    def restride(self, x: View) -> View | None:
        """The output's place in the memory of x. None if the strides do not allow it, and a dense copy is needed."""
        raise NotImplementedError


class Value(Protocol):
    """A tensor in a graph."""

    spec: TensorSpec

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


class Emitter(Protocol):
    """Handed to `Composed.compose`."""

    def __call__(self, op: Op, *inputs: Any) -> list[Any]:
        """Adds a node, and gives its results. Absent inputs at the end may be left out."""


@dataclass(frozen=True)
class Composed(Op):
    """An op made of others. It leaves their nodes in the graph, and none of its own."""

    def compose(self, emit: Emitter, *inputs: Any, **_: Any) -> Sequence[Any]:
        raise NotImplementedError


def wide(x: torch.Tensor) -> torch.Tensor:
    """For references: `x` in fp32, unless it is in fp64.

    >>> wide(ones(1).half()).dtype, wide(ones(1).double()).dtype
    (torch.float32, torch.float64)
    """
    return x if x.dtype == torch.float64 else x.float()
