"""The write into a paged cache, as a scatter of heads.

The operators made for it take neither a slot of -1 nor a cache whose heads lie apart.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atb_py.kernels.accelerator.ascend.library import Enqueuing, torch_npu
from atb_py.kernels.lowering import Lowering
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.view import View


def lower_cache_write(emit: Lowering, tiling: Any) -> bool:
    fields = ("key", "value", "key_cache", "value_cache", "slots")
    if not (tiling.sets_only(fields) and tiling.key.numel and can_write(tiling)):
        return False
    for rows, cache in ((tiling.key, tiling.key_cache), (tiling.value, tiling.value_cache)):
        if rows:
            write(emit, rows, cache, tiling.slots)
    return True


def can_write(tiling: Any) -> bool:
    """Whether each cache is floats whose heads are rows of one matrix."""
    return all(
        cache.dtype in FLOATS and cache.numel and all(stride % cache.shape[3] == 0 for stride in cache.strides[:3])
        for cache in filter(None, (tiling.key_cache, tiling.value_cache))
    )


def write(emit: Lowering, rows: View, cache: View, slots: View) -> None:
    (blocks, size, heads, width), steps = map(int, cache.shape), [int(s // cache.shape[3]) for s in cache.strides[:3]]
    places = emit.once(_emit_places, slots, heads, _Places(blocks, size, *steps))
    matrix = cache.strided(
        ((blocks - 1) * steps[0] + (size - 1) * steps[1] + (heads - 1) * steps[2] + 1, width), (width, 1)
    )
    emit.call("npu: scatter_nd_update", _Scatter(), rows, *places, matrix)


def _emit_places(emit: Lowering, slots: View, heads: int, places: "_Places") -> list[View]:
    specs = [(slots.shape, DType.INT64), ((*slots.shape, heads, 1), DType.INT64), ((1,), DType.BOOL)]
    results = [emit.temporary(TensorSpec(*spec)) for spec in specs]
    emit.call("torch: cache places", places, slots, *results)
    return results


@dataclass(frozen=True)
class _Places(Enqueuing):
    """No index may be out of range, and dropping one would wait. So a token to skip repeats the write of another."""

    blocks: int
    size: int
    block_step: int  # in rows of the matrix, like the next two
    line_step: int
    head_step: int

    def __call__(self, slots: Tensor, sources: Tensor, places: Tensor, any_kept: Tensor) -> None:
        slots, device = slots.long(), slots.device
        kept = (slots >= 0) & (slots < self.blocks * self.size)
        any_kept.copy_(kept.any())
        sources.copy_(torch.where(kept, torch.arange(len(slots), device=device), kept.float().argmax()))
        slots = slots.index_select(0, sources) * any_kept
        firsts = slots // self.size * self.block_step + slots % self.size * self.line_step
        places.copy_((firsts[:, None] + torch.arange(places.shape[1], device=device) * self.head_step)[..., None])


@dataclass(frozen=True)
class _Scatter(Enqueuing):
    def __call__(self, rows: Tensor, sources: Tensor, places: Tensor, any_kept: Tensor, matrix: Tensor) -> None:
        """If every token is to be skipped, they all put back what slot 0 holds."""
        present = matrix.index_select(0, places[0, :, 0])
        updates = torch.where(any_kept, rows.index_select(0, sources).to(matrix.dtype), present)
        torch_npu().npu_scatter_nd_update_(matrix, places, updates)
