"""Split: consecutive slices along one axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from pydantic import Field
from torch import Tensor

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, Operator, frozen, unit_call
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.movement.slice import Narrow


class SplitParam(Param):
    """x -> `split_num` parts: equal ones, or those of `split_sizes`.

    >>> atb.Operation(atb.SplitParam(split_dim=0, split_num=2)).forward([torch.arange(4.0)])
    [tensor([0., 1.]), tensor([2., 3.])]
    """

    split_dim: int = 0
    split_num: int = 2
    split_sizes: list[int] = Field(default_factory=list)

    def _bind(self) -> Binding:
        count, sizes = self.split_num, self.split_sizes
        expect(count >= 1, "split_num", "at least 1", count)
        expect(len(sizes) in (0, count), "split_sizes", f"split_num = {count} sizes", sizes)
        return Binding(Split(tuple(sizes) or count, self.split_dim), Split.inputs)


@dataclass(frozen=True)
class Split(Composed):
    inputs = ("x",)

    parts: int | tuple[int, ...]  # a count of equal parts, or their sizes
    axis: int

    @property
    def output_count(self) -> int:
        return len(self.parts) if isinstance(self.parts, tuple) else self.parts

    def compose(self, emit: Emitter, x: Value) -> list[Value]:
        axis = check.axis("split_dim", self.axis, len(x.shape))
        extent, sizes = x.shape[axis], self.parts
        if not isinstance(sizes, tuple):
            expect(sizes >= 1 and extent % sizes == 0, "split_num", f"a divisor of {extent}", sizes)
            sizes = (extent // sizes,) * sizes
        expect(sum(sizes) == extent, "split_sizes", f"sizes that sum to {extent}", list(sizes))
        starts = accumulate(sizes, initial=0)
        return [emit(Narrow(axis, start, size), x)[0] for start, size in zip(starts, sizes, strict=False)]


def _as_sizes(x: Tensor, parts: int | Sequence[int], dim: int, **_: object) -> dict[str, Sequence[int]]:
    if isinstance(parts, Sequence):
        return {}
    expect(parts >= 1 and x.shape[dim] % parts == 0, "Split: split_num", "a divisor of the axis", parts)
    return {"parts": [x.shape[dim] // parts] * parts}


@unit_call(Operator("split", "Tensor x, SymInt[] parts, int dim=0", convert=_as_sizes))
def split(
    x: Tensor, parts: int | Sequence[int], dim: int = 0, *, out: Sequence[Tensor] | None = None
) -> Call[tuple[Tensor, ...]]:
    """Cuts x along `dim` into a number of equal parts, or into parts of the given sizes.

    >>> atb.split(tensor([1.0, 2.0, 3.0]), [1, 2])
    (tensor([1.]), tensor([2., 3.]))
    """
    return Call(Split, x, out=out, parts=frozen(parts), axis=dim)
