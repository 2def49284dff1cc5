"""Slice: a box out of a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field
from torch import Tensor

from atb_py.errors import expect
from atb_py.ops.base.call import Call, frozen, unit_call
from atb_py.ops.base.op import Composed, Emitter, Value, ViewOp
from atb_py.ops.base.param import Binding, Param
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View


class SliceParam(Param):
    """x -> the box. A negative offset counts from the end, and a size of -1 runs to the end.

    >>> atb.Operation(atb.SliceParam(offsets=[1], size=[2])).forward([torch.arange(4.0)])
    [tensor([1., 2.])]
    """

    offsets: list[int] = Field(default_factory=list)
    size: list[int] = Field(default_factory=list)

    def _bind(self) -> Binding:
        return Binding(Slice(tuple(self.offsets), tuple(self.size)), Slice.inputs)


@dataclass(frozen=True)
class Slice(Composed):
    inputs = ("x",)

    offsets: tuple[int, ...]
    size: tuple[int, ...]

    def compose(self, emit: Emitter, x: Value) -> list[Value]:
        for name, values in (("offsets", self.offsets), ("size", self.size)):
            expect(len(values) == len(x.shape), name, f"a value for each axis of {x.spec}", list(values))
        for axis, (offset, size, extent) in enumerate(zip(self.offsets, self.size, x.shape, strict=True)):
            start = offset + extent if offset < 0 else offset
            if offset != 0 or size != -1:
                [x] = emit(Narrow(axis, start, extent - start if size == -1 else size), x)
        return [x]


@dataclass(frozen=True)
class Narrow(ViewOp):
    """A slice along one axis."""

    axis: int
    start: int
    size: int
    step: int = 1

    @property
    def name(self) -> str:
        return "Slice"

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        shape = list(x.shape)
        extent, shape[self.axis] = shape[self.axis], self.size
        fits = self.start >= 0 and self.size >= 0 and self.start + (self.size - 1) * self.step < extent
        expect(fits, f"axis {self.axis}", f"a slice within {extent}", f"{self.size} from {self.start}")
        return [TensorSpec(shape, x.dtype)]

    def reference(self, x: Tensor) -> list[Tensor]:
        start, stop = int(self.start), int(self.start + self.size * self.step)
        return [x.movedim(self.axis, 0)[start : stop : self.step].movedim(0, self.axis)]

    def restride(self, x: View) -> View | None:
        return x.narrow(self.axis, self.start, self.size, self.step)


@unit_call()
def slice(x: Tensor, offsets: Sequence[int], size: Sequence[int], *, out: Tensor | None = None) -> Call[Tensor]:
    """The box of shape `size` at `offsets`. A negative offset counts from the end, and a size of -1 runs to the end.

    >>> atb.slice(ones(4, 6), offsets=[1, -2], size=[2, -1]).shape
    torch.Size([2, 2])
    """
    return Call(Slice, x, out=out, offsets=frozen(offsets), size=frozen(size))
