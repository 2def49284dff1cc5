"""DeepSeek's attention, and what comes before it."""

from collections.abc import Iterator
from typing import Any

import torch

import atb_py as atb
from atb_py.check.case import Case, Tensors, group
from atb_py.check.cases.attention import paged_cache


def _latent(heads: int, cache_mode: str, **fields: Any) -> atb.MultiLatentAttentionParam:
    return atb.MultiLatentAttentionParam(heads, 0.2, 1, cache_mode=cache_mode, **fields)


@group(torch.float32, torch.bfloat16)
def latent_attention(t: Tensors) -> Iterator[Case]:
    joined, _, *places = paged_cache(t, [300, 0, 9], 16, 1, 47)
    caches = t.place(joined[..., :40].contiguous()), t.place(joined[..., 40:].contiguous())
    yield Case("many heads", _latent(101, "krope_ctkv"), t(3, 101, 40), t(3, 101, 7), *caches, *places)
    several = _latent(2, "krope_ctkv", mask_type=2, calc_type=3, mask_use_status_type=1)
    yield Case(
        "several queries",
        several,
        t(6, 2, 40),
        t(6, 2, 7),
        *caches,
        *places,
        t(1),
        t.ints([2, 1, 3]),
        t.ints([1, 1, 0]),
    )

    joined, _, *places = paged_cache(t, [530, 3], 24, 1, 320)
    wide = t(3, 17, 288), t(3, 17, 32), t.place(joined[..., :288].contiguous()), t.place(joined[..., 288:].contiguous())
    yield Case("wide", _latent(17, "krope_ctkv", mask_type=2, calc_type=1), *wide, *places, t(1), t.ints([2, 1]))

    places = [t.ints([[2, 0], [1, 1]]), t.ints([9, 2])]
    yield Case("NZ", _latent(3, "nzcache"), t(2, 3, 48), t(2, 3, 16), t(3, 3, 5, 16), t(3, 1, 5, 16), *places)
    operands = t.int8s(2, 3, 64), t(2, 3, 16), t.int8s(3, 2, 5, 32), t(3, 1, 5, 16)
    yield Case("int8", _latent(3, "int8_nzcache"), *operands, *places, t.scales(1e-4, 3), t.scales(1e-5, 3))

    q, keys, lengths = (t(7, 2, 9), t(7, 2, 4)), (t(12, 1, 9), t(12, 1, 4), t(12, 1, 5)), t.ints([[3, 4], [12, 0]])
    earlier = t(7, 2, 5), t(2, 7, dtype=torch.float32)
    yield Case("ring", atb.RingMLAParam(0, 2, 1, 0.3), *q, *keys, t(1), lengths, *earlier)
    prefill, padded = _latent(2, "krope_ctkv", mask_type=3, calc_type=4), (t(2, 6, 9), t(2, 6, 4), t(2, 6, 9))
    yield Case("prefill", prefill, *q, *padded, t.ints([3, 4]), t.ints([6, 4]))


@group(torch.float16)
def before_latent_attention(t: Tensors) -> Iterator[Case]:
    def projection(outputs: int, depth: int) -> list[torch.Tensor]:
        quantizing = [t(depth), t(depth), t.floats([0.05]), t.ints([3], torch.int8)]
        return [*quantizing, t.int8s(outputs, depth), t.scales(3e-5, outputs), t.below(99, outputs)]

    tables, slots = (t(3, 16), t(3, 16)), t.ints([5, -1, 0])
    common = [t(3, 9), *projection(32 + 16 + 7, 9), *projection(2 * 21, 7), t(32), *tables, t(2, 5, 32, scale=0.3)]
    last = slots, t.floats([0.03]), t.floats([20, 30])
    yield Case("one cache", atb.MlaPreprocessParam(quant_mode=1), *common, t(2, 4, 1, 48), t(0), *last)
    int8_caches = t.int8s(2, 1, 4, 32), t(2, 1, 4, 16)
    yield Case("int8 NZ", atb.MlaPreprocessParam(cache_mode=2), *common, *int8_caches, *last, quantized=True)
    yield Case("norm and rope", atb.NormRopeReshapeParam(), t(3, 1, 9), t(9), t(3, 16), *tables, slots, t(2, 4, 1, 25))
    yield Case("rope and concat", atb.RopeQConcatParam(), t(3, 32), *tables, t(3, 2, 5))
