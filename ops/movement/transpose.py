"""Transpose: any permutation of the axes."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field
from torch import Tensor

from atb_py.errors import expect
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, Operator, frozen, unit_call
from atb_py.ops.base.op import ViewOp
from atb_py.ops.base.param import Binding, Param
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View


class TransposeParam(Param):
    """x -> x.permute(perm).

    >>> atb.Operation(atb.TransposeParam(perm=[2, 0, 1])).forward([ones(2, 3, 4)])[0].shape
    torch.Size([4, 2, 3])
    """

    perm: list[int] = Field(default_factory=list)

    def _bind(self) -> Binding:
        return Binding(Transpose(tuple(self.perm)), Transpose.inputs)


@dataclass(frozen=True)
class Transpose(ViewOp):
    """x.permute(perm), as a view.

    >>> Transpose((1, 0)).infer(TensorSpec([2, 8], "float32"))
    [float32[8, 2]]
    """

    perm: tuple[int, ...]

    def __post_init__(self) -> None:
        """One spelling for each permutation, so that fusions recognise it."""
        rank = len(self.perm)
        object.__setattr__(self, "perm", tuple(axis + rank if -rank <= axis < 0 else axis for axis in self.perm))

    @classmethod
    def swapping(cls, rank: int, first: int, second: int) -> "Transpose":
        perm = list(range(rank))
        first, second = check.axis("dim0", first, rank), check.axis("dim1", second, rank)
        perm[first], perm[second] = second, first
        return cls(tuple(perm))

    def infer(self, x: TensorSpec) -> list[TensorSpec]:
        axes = sorted(check.axis("perm", axis, x.rank) for axis in self.perm)
        expect(axes == list(range(x.rank)), "perm", f"each of the {x.rank} axes once", list(self.perm))
        return [TensorSpec([x.shape[axis] for axis in self.perm], x.dtype)]

    def reference(self, x: Tensor) -> list[Tensor]:
        return [x.permute(self.perm)]

    def restride(self, x: View) -> View | None:
        return x.permute(*self.perm)


@unit_call(Operator("transpose", "Tensor x, int[] perm"))
def transpose(x: Tensor, perm: Sequence[int], *, out: Tensor | None = None) -> Call[Tensor]:
    """x.permute(perm), made contiguous.

    >>> atb.transpose(ones(2, 3, 4), [2, 0, 1]).shape
    torch.Size([4, 2, 3])
    """
    return Call(Transpose, x, out=out, perm=frozen(perm))
