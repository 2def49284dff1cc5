"""Writes or adds rows at indices, which may repeat: a sum is rounded once, and of plain writes the last one stays."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op, wide
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.movement.scatter_rows import ScatterRowsTiling

_NUMBERS = (*FLOATS, DType.INT8, DType.UINT8, DType.INT32, DType.INT64)


@dataclass(frozen=True)
class ScatterRows(Op):
    """Along `axis`, target[indices[i]] = updates[i], or gains alpha times that.

    The indices are one list, or one for each entry of the axes before `axis`. With `count`, only so many are read.
    """

    inputs = ("target", "indices", "updates", "alpha", "count")
    optional = ("alpha", "count")
    writes = ("target",)
    kernel = ScatterRowsTiling

    axis: int
    adds: bool

    @property
    def output_count(self) -> int:
        return 0

    def infer(self, *specs: Any) -> list[TensorSpec]:
        target, indices, updates, alpha, count = specs
        check.dtypes(FLOATS if alpha else _NUMBERS, target=target, alpha=alpha)
        check.dtypes([target.dtype], updates=updates)
        check.indices(indices=indices, count=count)
        check.shape("alpha", alpha, 1)
        check.shape("count", count, 1)
        before, after = target.shape[: self.axis], target.shape[self.axis + 1 :]
        check.shape("indices", indices, *(before if indices.rank > 1 else ()), "count")
        check.shape("updates", updates, *before, indices.shape[-1], *after)
        return []

    def reference(self, target: Tensor, indices: Tensor, updates: Tensor, alpha: Any, count: Any) -> list[Tensor]:
        used = indices.shape[-1] if count is None else int(count)
        updates = updates.narrow(self.axis, 0, used)
        places = indices.long()[..., :used][(..., *[None] * (target.dim() - self.axis - 1))].expand_as(updates)
        if not self.adds:
            for i in range(used):  # one by one, as scatter_ may take repeats in any order
                target.scatter_(self.axis, places.narrow(self.axis, i, 1), updates.narrow(self.axis, i, 1))
        elif target.is_floating_point():
            target.copy_(wide(target).scatter_add(self.axis, places, wide(updates) * (1 if alpha is None else alpha)))
        else:
            target.scatter_add_(self.axis, places, updates)
        return []

    def lower(self, emit: Lowering, target: View, indices: View, updates: View, alpha: Any, count: Any) -> None:
        outer, inner = math.prod(target.shape[: self.axis]), math.prod(target.shape[self.axis + 1 :])
        rows, length = emit.rows(target, outer, target.shape[self.axis], inner), indices.shape[-1]
        lists = emit.reshape(indices, outer, length) if indices.rank > 1 else indices.expand((outer, length))
        updates = emit.rows(updates, outer, length, inner)
        emit.launch(
            ScatterRowsTiling(target=rows, indices=lists, updates=updates, alpha=alpha, valid=count, adds=self.adds)
        )
        if rows.buffer is not target.buffer:
            emit.copy(emit.reshape(rows, *target.shape), target)


@dataclass(frozen=True)
class Scatter(Op):
    """A copy of x, with single values written or added at indices along its last axis."""

    inputs = ("x", "indices", "updates")
    kernel = ScatterRowsTiling

    adds: bool

    def infer(self, x: TensorSpec, indices: TensorSpec, updates: TensorSpec) -> list[TensorSpec]:
        ScatterRows(x.rank - 1, self.adds).infer(x, indices, updates, None, None)
        return [x]

    def reference(self, x: Tensor, indices: Tensor, updates: Tensor) -> list[Tensor]:
        result = x.clone()
        ScatterRows(x.dim() - 1, self.adds).reference(result, indices, updates, None, None)
        return [result]

    def lower(self, emit: Lowering, x: View, indices: View, updates: View, out: View) -> None:
        emit.copy(x, out)
        ScatterRows(x.rank - 1, self.adds).lower(emit, out, indices, updates, None, None)


@dataclass(frozen=True)
class SumRows(Op):
    """Row r of the result is the sum of those of x whose index is r, among the first `count`."""

    inputs = ("x", "indices", "count")
    kernel = ScatterRowsTiling

    rows: int
    dtype: DType

    def infer(self, x: TensorSpec, _indices: TensorSpec, _count: TensorSpec) -> list[TensorSpec]:
        return [TensorSpec((self.rows, x.shape[1]), self.dtype)]

    def reference(self, x: Tensor, indices: Tensor, count: Tensor) -> list[Tensor]:
        zeros = wide(x).new_zeros(int(self.rows), x.shape[1])
        return [zeros.index_add(0, indices.long()[: int(count)], wide(x)[: int(count)])]

    def lower(self, emit: Lowering, x: View, indices: View, count: View, out: View) -> None:
        x, out = (emit.rows(view, 1, *view.shape) for view in (x, out))
        lists = emit.reshape(indices, 1, indices.numel)
        emit.launch(ScatterRowsTiling(target=out, indices=lists, updates=x, valid=count, adds=True, clears=True))
