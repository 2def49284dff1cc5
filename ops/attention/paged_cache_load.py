"""PagedCacheLoad: reads sequences out of a paged cache, one after another."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.attention.layouts import nz_cache
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Op, Value
from atb_py.ops.base.param import Binding, Choice, Param
from atb_py.tiling.attention.cache_load import CacheLoadTiling
from atb_py.tiling.base.spec import TensorSpec


class PagedCacheLoadParam(Param):
    """key_cache, value_cache, block_tables [B, any], lens [B], key, value, {seq_starts [B]} -> key and value, written.

    ND: the caches are [blocks, block size, G, D], key and value [T, G, D], and seq_starts is always there. With
    `has_seq_starts`, a sequence begins at the block that holds its start. In cumsum mode, lens is [B + 1] from 0.
    NZ: the caches are [blocks, G*D / w, block size, w], and key and value [T, G*D].

    >>> cache, load = torch.arange(4.0).view(2, 2, 1, 1), atb.Operation(atb.PagedCacheLoadParam(kv_cache_cfg=1))
    >>> inputs = [cache, cache, tensor([[1, 0]]), tensor([3]), zeros(3, 1, 1), zeros(3, 1, 1), tensor([0])]
    >>> load.forward(inputs)[0].flatten()
    tensor([2., 3., 0.])
    """

    class KvCacheCfg(Choice):
        K_CACHE_V_CACHE_NZ = 0
        K_CACHE_V_CACHE_ND = 1

    kv_cache_cfg: KvCacheCfg = KvCacheCfg.K_CACHE_V_CACHE_NZ
    is_seq_lens_cumsum_mode: bool = False
    has_seq_starts: bool = False

    def _bind(self) -> Binding:
        if self.kv_cache_cfg == self.KvCacheCfg.K_CACHE_V_CACHE_ND:
            return Binding(PagedCacheLoad(self.is_seq_lens_cumsum_mode, self.has_seq_starts), PagedCacheLoad.inputs)
        self._only_default("is_seq_lens_cumsum_mode", "has_seq_starts", within=self.kv_cache_cfg.name)
        return Binding(NzPagedCacheLoad(), NzPagedCacheLoad.inputs)


@dataclass(frozen=True)
class PagedCacheLoad(Op):
    """The caches' heads may be pieces, as long as a row of key or value holds as many values as they do."""

    inputs = ("key_cache", "value_cache", "block_tables", "lens", "key", "value", "seq_starts")
    optional = ("seq_starts",)
    writes = ("key", "value")
    kernel = CacheLoadTiling

    totals: bool = False
    has_starts: bool = False

    @property
    def output_count(self) -> int:
        return 0

    def infer(self, *specs: Any) -> list[TensorSpec]:
        key_cache, value_cache, block_tables, lens, key, value, starts = specs
        check.shape("key_cache", key_cache, "blocks", "block size", "heads", "width")
        check.shape("value_cache", value_cache, *key_cache.shape[:2], "heads", "width")
        expect(key_cache.shape[1] > 0, "key_cache", "blocks of at least one row", key_cache)
        check.min_rank("key", key, 2)
        for name, rows, cache in (("key", key, key_cache), ("value", value, value_cache)):
            check.holds(name, rows, cache)
            check.shape(
                name, rows, key.shape[0], *([math.prod(cache.shape[2:])] if rows.rank == 2 else cache.shape[2:])
            )
        starts = starts if self.has_starts else None
        check.indices(block_tables=block_tables, lens=lens, seq_starts=starts)
        check.shape("block_tables", block_tables, "sequences", "blocks of a sequence")
        check.shape("lens", lens, block_tables.shape[0] + self.totals)
        check.shape("seq_starts", starts, block_tables.shape[0])
        return []

    def reference(self, *tensors: Any) -> list[Tensor]:
        key_cache, value_cache, block_tables, lens, key, value, starts = tensors
        size, token = key_cache.shape[1], 0
        for s, length in enumerate((lens.long().diff() if self.totals else lens).tolist()):
            positions = torch.arange(length, device=key.device)
            blocks = block_tables[s].long()[
                (int(starts[s]) // size if self.has_starts and length else 0) + positions // size
            ]
            for rows, cache in ((key, key_cache), (value, value_cache)):
                rows[token : token + length] = cache[blocks, positions % size].reshape(length, *rows.shape[1:])
            token += length
        return []

    def lower(self, emit: Lowering, *views: Any) -> None:
        key_cache, value_cache, block_tables, lens, key, value, starts = views
        emit.launch(
            CacheLoadTiling(
                key_cache=emit.rows(key_cache),
                value_cache=emit.rows(value_cache),
                block_table=block_tables,
                lengths=lens,
                starts=starts if self.has_starts else None,
                key=emit.reshape(key, key.shape[0], *key_cache.shape[2:]),
                value=emit.reshape(value, key.shape[0], *value_cache.shape[2:]),
                totals=self.totals,
            )
        )


@dataclass(frozen=True)
class NzPagedCacheLoad(Composed):
    inputs = PagedCacheLoad.inputs[:-1]

    @property
    def name(self) -> str:
        return "PagedCacheLoad"

    @property
    def output_count(self) -> int:
        return 2

    def compose(self, emit: Emitter, key_cache: Value, value_cache: Value, *others: Value) -> list[Value]:
        caches = nz_cache(emit, "key_cache", key_cache), nz_cache(emit, "value_cache", value_cache)
        return emit(PagedCacheLoad(), *caches, *others)
