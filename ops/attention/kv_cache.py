"""KvCache: appends each sequence's new rows to one layer of a contiguous cache."""

from dataclasses import dataclass

from atb_py.ops.attention.layer_cache import AppendToLayer
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Param
from atb_py.ops.movement.views import reshaped


class KvCacheParam(Param):
    """new [T, n], layer_id [1], cache [layers, B, S, n], token_offset [B], seq_len [B] -> nothing.

    In place, sequence s fills the seq_len[s] rows that end at token_offset[s].

    >>> cache = zeros(1, 1, 4, 1)
    >>> atb.Operation(atb.KvCacheParam()).forward([ones(2, 1), tensor([0]), cache, tensor([3]), tensor([2])])
    []
    >>> cache.flatten()
    tensor([0., 1., 1., 0.])
    """

    def _bind(self) -> Binding:
        return Binding(KvCache(), KvCache.inputs)


@dataclass(frozen=True)
class KvCache(Composed):
    inputs = ("new", "layer_id", "cache", "token_offset", "seq_len")

    @property
    def output_count(self) -> int:
        return 0

    def compose(self, emit: Emitter, new: Value, layer_id: Value, cache: Value, *lengths: Value) -> list[Value]:
        check.shape("new", new.spec, "tokens", "width")
        check.shape("cache", cache.spec, "layers", "batch", "length", new.shape[1])
        rows = reshaped(emit, new, new.shape[0], 1, new.shape[1])
        emit(AppendToLayer(), rows, rows, None, cache, None, None, *lengths, layer_id)
        return []
