"""The cache write of KV compression, where each head of each sequence keeps only some of its tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Op, wide
from atb_py.tiling.attention.compressed_cache import CompressedCacheTiling
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec


@dataclass(frozen=True)
class CompressedCache(Op):
    """Without offset_index, a head keeps its last `wins` tokens. With it, it drops the `wins` from there on."""

    inputs = ("key", "value", "key_cache", "value_cache", "slots", "wins", "seq_len", "offset_index")
    optional = ("value", "value_cache", "offset_index")
    writes = ("key_cache", "value_cache")
    kernel = CompressedCacheTiling

    keeps_mean: bool  # of the dropped tokens, as one row

    @property
    def name(self) -> str:
        return "ReshapeAndCache"

    @property
    def output_count(self) -> int:
        return 0

    def infer(self, *specs: Any) -> list[TensorSpec]:
        key, value, key_cache, value_cache, slots, wins, seq_len, offsets = specs
        check.shape("key", key, "tokens", "heads", "width")
        check.shape("key_cache", key_cache, "blocks", "block size", 1, "width")
        for name, rows, cache in (("key", key, key_cache), ("value", value, value_cache)):
            if rows:
                check.dtypes(FLOATS if self.keeps_mean else [*FLOATS, DType.INT8], **{name: rows})
                check.holds(f"{name}_cache", cache, rows)
                check.shape(name, rows, *key.shape[:2], "width")
                check.shape(f"{name}_cache", cache, *key_cache.shape[:3], rows.shape[2])
        check.indices(slots=slots, wins=wins, seq_len=seq_len, offset_index=offsets)
        check.shape("seq_len", seq_len, "sequences")
        for name, spec in (("slots", slots), ("wins", wins), ("offset_index", offsets)):
            check.shape(name, spec, seq_len.shape[0] * key.shape[1])
        return []

    def reference(self, *tensors: Any) -> list[Tensor]:
        key, value, key_cache, value_cache, slots, wins, seq_len, offsets = tensors
        heads, size, lengths = key.shape[1], key_cache.shape[1], seq_len.tolist()
        for i, slot in enumerate(slots.tolist()):
            s, offset = i // heads, None if offsets is None else int(offsets[i])
            for rows, cache in ((key, key_cache), (value, value_cache)):
                if rows is not None and slot >= 0:
                    kept = self._kept(rows[sum(lengths[:s]) :][: lengths[s], i % heads], int(wins[i]), offset)
                    places = torch.arange(slot, slot + len(kept), device=cache.device)
                    cache[places // size, places % size, 0] = kept.to(cache.dtype)
        return []

    def _kept(self, rows: Tensor, win: int, offset: int | None) -> Tensor:
        if offset is None:
            return rows[max(len(rows) - win, 0) :]
        if offset == -1 or not win:
            return rows
        mean = [wide(rows[offset : offset + win]).mean(0, keepdim=True)] if self.keeps_mean else []
        return torch.cat([rows[:offset], *mean, rows[offset + win :]])

    def lower(self, emit: Lowering, *views: Any) -> None:
        key, value, key_cache, value_cache, slots, wins, seq_len, offsets = views
        emit.launch(
            CompressedCacheTiling(
                key=emit.rows(key),
                value=emit.rows(value),
                key_cache=key_cache,
                value_cache=value_cache,
                slots=slots,
                wins=wins,
                seq_len=seq_len,
                offsets=offsets,
                keeps_mean=self.keeps_mean,
            )
        )
