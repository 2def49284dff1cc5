"""Gather: takes entries along one axis, as numpy.take does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call, unit_call
from atb_py.ops.base.op import Op
from atb_py.ops.base.param import Binding, Param
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.movement.gather import GatherTiling


class GatherParam(Param):
    """x, indices -> shape x[:axis] + indices[batch_dims:] + x[axis + 1:].

    >>> atb.Operation(atb.GatherParam()).forward([tensor([10.0, 11.0, 12.0]), tensor([2, 0])])
    [tensor([12., 10.])]
    """

    axis: int = 0
    batch_dims: int = 0

    def _bind(self) -> Binding:
        return Binding(Gather(self.axis, self.batch_dims), Gather.inputs)


@dataclass(frozen=True)
class Gather(Op):
    inputs = ("x", "indices")
    kernel = GatherTiling
    only_enqueues = True

    axis: int = 0
    batch_dims: int = 0

    def infer(self, x: TensorSpec, indices: TensorSpec) -> list[TensorSpec]:
        check.indices(indices=indices)
        axis, shared = check.axis("axis", self.axis, x.rank), self.batch_dims
        expect(0 <= shared <= axis, "batch_dims", f"a value from 0 to axis = {axis}", shared)
        batch = x.shape[:shared]
        expect(indices.shape[:shared] == batch, "indices", f"a shape that starts with {list(batch)}", indices)
        return [TensorSpec(x.shape[:axis] + indices.shape[shared:] + x.shape[axis + 1 :], x.dtype)]

    def _sizes(self, x: Sequence[int], indices: Sequence[int]) -> list[int]:
        """Batch, outer, axis, inner, and indices for each batch entry."""
        axis, shared = self.axis % len(x), self.batch_dims
        return [math.prod(part) for part in (x[:shared], x[shared:axis], [x[axis]], x[axis + 1 :], indices[shared:])]

    def reference(self, x: Tensor, indices: Tensor) -> list[Tensor]:
        batch, outer, extent, inner, count = self._sizes(x.shape, indices.shape)
        chosen = indices.long().reshape(batch, 1, count, 1).expand(batch, outer, count, inner)
        axis = self.axis % x.dim()
        shape = (*x.shape[:axis], *indices.shape[self.batch_dims :], *x.shape[axis + 1 :])
        return [x.reshape(batch, outer, extent, inner).gather(2, chosen).reshape(shape)]

    def lower(self, emit: Lowering, x: View, indices: View, out: View) -> None:
        batch, outer, extent, inner, count = self._sizes(x.shape, indices.shape)
        emit.launch(
            GatherTiling(
                x=emit.rows(x, batch, outer, extent, inner),
                indices=emit.reshape(indices, batch, count),
                out=emit.rows(out, batch, outer, count, inner),
            )
        )


@unit_call()
def gather(
    x: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0, *, out: Tensor | None = None
) -> Call[Tensor]:
    """Takes entries along `axis`, as numpy.take does. The first `batch_dims` axes are shared with the indices.

    The result's shape is x[:axis] + indices[batch_dims:] + x[axis + 1:].

    >>> atb.gather(tensor([10.0, 11.0, 12.0]), tensor([2, 0]))
    tensor([12., 10.])
    """
    return Call(Gather, x, indices, out=out, axis=axis, batch_dims=batch_dims)
