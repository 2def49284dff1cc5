"""ScatterRows: a block takes a run of columns in all rows, so that no two meet at a repeated index."""

from dataclasses import dataclass
from typing import Self

from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Indices, OptionalIndices, RangeTiling, Scratch

_COLUMNS = 1024  # at a time


@dataclass(frozen=True, kw_only=True)
class ScatterRowsTiling(RangeTiling):
    """target[o, indices[o, i]] = updates[o, i], or gains alpha times that. A sum is rounded once."""

    target: TensorSpec  # [outer, rows, inner]
    indices: Indices  # [outer, count]
    updates: TensorSpec  # [outer, count, inner]
    alpha: TensorSpec | None = None  # [1]
    valid: OptionalIndices = None  # [1]: only so many of the indices count
    adds: bool
    clears: bool = False  # the target starts as zeros
    columns: int = 0
    order: Scratch.Int64 = 0
    total: Scratch.Float = 0
    buffer: Scratch.Float = 0

    def tile(self, platform: Platform) -> Self:
        outer, count, inner = self.updates.shape
        buffers = {"order": count, "total": _COLUMNS, "buffer": _COLUMNS}
        return self.split(
            platform, outer * inner, count + 1, multiple=min(max(inner, 1), 64), columns=_COLUMNS, **buffers
        )
