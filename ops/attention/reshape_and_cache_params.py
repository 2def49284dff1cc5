"""ATB's three Params that write tokens' keys and values into a paged cache."""

from dataclasses import dataclass

from atb_py.ops.attention.compressed_cache import CompressedCache
from atb_py.ops.attention.layouts import in_pieces, nz_cache
from atb_py.ops.attention.reshape_and_cache import ReshapeAndCache
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Choice, Param, present
from atb_py.ops.movement.with_strides import with_strides


class ReshapeAndCacheParam(Param):
    """key and {value} [T, G, D], their caches [blocks, block size, G, D], slots [T] -> the caches, written.

    With compression the caches have one head, and wins, seq_len [B] and {offset_index} follow. Each head of each
    sequence then has a slot, a win and an offset, and fills rows from its slot on: KVHEAD its last `wins` tokens,
    KVHEAD_ROPE all of them, but with one mean row for the `wins` from its offset on, unless that is -1.

    >>> new, write = ones(1, 1, 1), atb.Operation(atb.ReshapeAndCacheParam())
    >>> write.forward([new, new, zeros(2, 2, 1, 1), zeros(2, 2, 1, 1), tensor([2])])[0].flatten()
    tensor([0., 0., 1., 0.])
    """

    class CompressType(Choice):
        COMPRESS_TYPE_UNDEFINED = 0
        COMPRESS_TYPE_KVHEAD = 1
        COMPRESS_TYPE_KVHEAD_ROPE = 2

    class KvCacheCfg(Choice):
        K_CACHE_V_CACHE = 0
        K_CACHE_V_BYPASS = 1
        K_CACHE_V_CACHE_NZ = 2

    compress_type: CompressType = CompressType.COMPRESS_TYPE_UNDEFINED
    kv_cache_cfg: KvCacheCfg = KvCacheCfg.K_CACHE_V_CACHE

    def _bind(self) -> Binding:
        both = self.kv_cache_cfg != self.KvCacheCfg.K_CACHE_V_BYPASS
        inputs = present(key=True, value=both, key_cache=True, value_cache=both, slots=True)
        if self.kv_cache_cfg == self.KvCacheCfg.K_CACHE_V_CACHE_NZ:
            self._only_default("compress_type", within=self.kv_cache_cfg.name)
            return Binding(NzReshapeAndCache(), inputs)
        if not self.compress_type:
            return Binding(ReshapeAndCache(), inputs)
        by_offset = self.compress_type == self.CompressType.COMPRESS_TYPE_KVHEAD_ROPE
        return Binding(CompressedCache(by_offset), inputs + present(wins=True, seq_len=True, offset_index=by_offset))


class ReshapeAndCacheWithStrideParam(ReshapeAndCacheParam):
    """The inputs of ReshapeAndCache, then the strides [3] of key and {value}, and their offsets [1] -> the caches.

    They are the views that these describe. Strides that are neither their own nor a contiguous tensor's are refused.

    >>> new, write = ones(1, 1, 1), atb.Operation(atb.ReshapeAndCacheWithStrideParam())
    >>> layout = [tensor(new.stride())] * 2 + [tensor([0])] * 2
    >>> write.forward([new, new, zeros(2, 2, 1, 1), zeros(2, 2, 1, 1), tensor([2]), *layout])[0].flatten()
    tensor([0., 0., 1., 0.])
    """

    def _bind(self) -> Binding:
        return with_strides(super()._bind(), "key", "value")


class ReshapeAndCacheOmniParam(Param):
    """key, value, their caches, slots, wins, seq_len, offset_index -> the caches, written.

    As ReshapeAndCache's COMPRESS_TYPE_KVHEAD_ROPE, but no row stands for the tokens that are dropped.

    >>> new, runs = torch.arange(1.0, 5.0).view(4, 1, 1), [tensor([0]), tensor([2]), tensor([4]), tensor([1])]
    >>> write = atb.Operation(atb.ReshapeAndCacheOmniParam())
    >>> write.forward([new, new, zeros(1, 4, 1, 1), zeros(1, 4, 1, 1), *runs])[0].flatten()
    tensor([1., 4., 0., 0.])
    """

    def _bind(self) -> Binding:
        return Binding(CompressedCache(keeps_mean=False), CompressedCache.inputs)


@dataclass(frozen=True)
class NzReshapeAndCache(Composed):
    """Each piece of a row is written as a head of its own."""

    inputs = ReshapeAndCache.inputs

    @property
    def name(self) -> str:
        return "ReshapeAndCache"

    @property
    def output_count(self) -> int:
        return 2

    def compose(self, emit: Emitter, *inputs: Value) -> list[Value]:
        key, value, key_cache, value_cache, slots = inputs
        for name, rows, cache in (("key", key, key_cache), ("value", value, value_cache)):
            pieces = nz_cache(emit, f"{name}_cache", cache)
            emit(ReshapeAndCache(), in_pieces(emit, name, rows, pieces), None, pieces, None, slots)
        return [key_cache, value_cache]
