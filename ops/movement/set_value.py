"""SetValue: writes a box of a tensor."""

from dataclasses import dataclass

from pydantic import Field

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.movement.copy import Assign
from atb_py.ops.movement.slice import Narrow


class SetValueParam(Param):
    """dst, src -> nothing. dst[starts:ends:strides] = src, in place.

    >>> x = zeros(4)
    >>> atb.Operation(atb.SetValueParam(starts=[1], ends=[3], strides=[1])).forward([x, ones(2)])
    []
    >>> x
    tensor([0., 1., 1., 0.])
    """

    starts: list[int] = Field(default_factory=list)
    ends: list[int] = Field(default_factory=list)
    strides: list[int] = Field(default_factory=list)

    def _bind(self) -> Binding:
        for name, values in self:
            expect(len(values) == len(self.starts), name, f"a value for each of starts, {self.starts}", values)
        expect(min(self.strides, default=1) >= 1, "strides", "steps of at least 1", self.strides)
        return Binding(SetValue(tuple(zip(self.starts, self.ends, self.strides, strict=True))), SetValue.inputs)


@dataclass(frozen=True)
class SetValue(Composed):
    inputs = ("dst", "src")

    box: tuple[tuple[int, int, int], ...]  # each axis's start, end and step

    @property
    def output_count(self) -> int:
        return 0

    def compose(self, emit: Emitter, dst: Value, src: Value) -> list[Value]:
        expect(len(self.box) == dst.spec.rank, "starts", f"a value for each axis of {dst.spec}", len(self.box))
        for axis, (start, end, step) in enumerate(self.box):
            fits = 0 <= start <= end <= dst.shape[axis]
            expect(fits, f"axis {axis}", f"a start and an end within {dst.shape[axis]}", f"{start} and {end}")
            [dst] = emit(Narrow(axis, start, len(range(start, end, step)), step), dst)
        check.dtypes([dst.dtype], src=src.spec)
        check.shape("src", src.spec, *dst.shape)
        emit(Assign(), dst, src)
        return []
