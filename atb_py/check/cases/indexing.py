"""ATB's small operations that index or rearrange, and the variants of its norms and cache writes."""

from collections.abc import Iterator

import torch

import atb_py as atb
from atb_py.check.case import Case, Tensors, group


@group(torch.float16)
def indexing(t: Tensors) -> Iterator[Case]:
    rows = t.ints([4, 0, 4, 2])
    yield Case("index add", atb.IndexAddParam(1, 1), t(2, 5, 3, 7), rows, t(2, 4, 3, 7), t(1))
    yield Case("index add, valid", atb.IndexAddParam(2), t(5, 1100), rows, t(4, 1100), t.ints([3]))
    yield Case("scatter", atb.ScatterElementsV2Param(), t(3, 5), t.below(5, 2, 7), t(2, 7), written=[0], exact=True)
    adding = atb.ScatterElementsV2Param(reduction="add")
    yield Case("scatter, added", adding, t.below(99, 3, 5), t.below(5, 3, 7), t.below(99, 3, 7), written=[0])
    yield Case("set value", atb.SetValueParam([1, 0], [3, 4], [1, 1]), t(3, 5), t(2, 4), written=[0], exact=True)
    yield Case("one-hot", atb.OnehotParam(1, 4), t.below(5, 2, 3), t.ints([7]), t.ints([-2]))
    yield Case("nonzero", atb.NonzeroParam(), t.below(2, 3, 2, 5, dtype=torch.int64))
    yield Case("repeat", atb.RepeatParam([2, 1, 3]), t(2, 5), exact=True)
    yield Case("to NZ", atb.TransdataParam(2), t(2, 3, 20), exact=True)
    yield Case("from NZ", atb.TransdataParam(1, [3, 40]), t.int8s(1, 2, 16, 32))


def _layout(t: Tensors, *views: torch.Tensor) -> list[torch.Tensor]:
    strides = [t.ints(x.stride(), torch.int64) for x in views]
    return strides + [t.ints([0], torch.int64) for _ in views]


@group(torch.bfloat16)
def norm_variants(t: Tensors) -> Iterator[Case]:
    x, gamma = t(3, 2, 20), t(20)
    yield Case("Cohere", atb.CohereLayerNormParam(), x, t(2, 20))
    yield Case("gathered residual", atb.GatherPreRmsNormParam(), t(3, 20), t(5, 20), t.below(5, 3), t(1, 20))
    yield Case("RMS, with strides", atb.RmsNormWithStrideParam(1), x, gamma, *_layout(t, x))
    layer = atb.LayerNormWithStrideParam(1, {"begin_norm_axis": 2})
    yield Case("layer, with strides", layer, x, gamma, t(20), *_layout(t, x))


@group(torch.float16)
def cache_variants(t: Tensors) -> Iterator[Case]:
    new, slots = (t(9, 2, 8), t(9, 2, 24)), t.ints([0, 5, -1, 7, 8, 9, 19, 3, 12])
    yield Case("NZ", atb.ReshapeAndCacheParam(0, 2), *new, t(5, 1, 4, 16), t(5, 3, 4, 16), slots, exact=True)
    caches = t(5, 4, 2, 8), t(5, 4, 2, 24)
    yield Case(
        "with strides", atb.ReshapeAndCacheWithStrideParam(), *new, *caches, slots, *_layout(t, *new), exact=True
    )

    runs, offsets = [t.ints(values) for values in ([0, 13, -1, 8], [3, 0, 1, 2], [7, 2])], t.ints([2, 4, 0, -1])
    for name, param, last in (
        ("the last tokens", atb.ReshapeAndCacheParam(1), []),
        ("a mean row", atb.ReshapeAndCacheParam(2), [offsets]),
        ("omni", atb.ReshapeAndCacheOmniParam(), [offsets]),
    ):
        yield Case(name, param, *new, t(5, 4, 1, 8), t(5, 4, 1, 24), *runs, *last)

    table, load = t.ints([[4, 0, 2], [-1, 3, -1]]), atb.PagedCacheLoadParam(1, True, True)
    yield Case("load", load, *caches, table, t.ints([0, 6, 8]), *new, t.ints([5, 4]), exact=True)
    nz = t.int8s(5, 1, 4, 32), t.int8s(5, 2, 4, 32), table, t.ints([9, 0]), t.int8s(9, 32), t.int8s(9, 64)
    yield Case("load from NZ", atb.PagedCacheLoadParam(), *nz)
    layers = t.int8s(5, 7), t.ints([1]), t.int8s(2, 2, 6, 7), t.ints([6, 2]), t.ints([3, 2])
    yield Case("contiguous", atb.KvCacheParam(), *layers, written=[2])
