"""The modes that only SelfAttentionParam and PagedAttentionParam reach."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

import atb_py as atb
from atb_py.check.case import Case, Tensors, group
from atb_py.check.cases.attention import paged_cache

_SLOPES = [0.5, -0.25, 0.125, 0.01]


def _self(calc_type: str, mask: str = "undefined", **fields: Any) -> atb.SelfAttentionParam:
    fields |= {"calc_type": calc_type, "mask_type": f"mask_type_{mask}"}
    return atb.SelfAttentionParam(head_num=4, kv_head_num=2, qk_scale=0.2, **fields)


def _flags(t: Tensors, size: int) -> torch.Tensor:
    hidden = torch.ones(size, size).triu(1)
    return t.floats(hidden if t.dtype == torch.bfloat16 else hidden * -10000)


@group()
def self_attention_masks(t: Tensors) -> Iterator[Case]:
    qkv, lengths = (t(146, 4, 24), t(146, 2, 24), t(146, 2, 24)), t.ints([5, 0, 140, 1])
    slopes = t.place(torch.tensor(_SLOPES))
    yield Case("triangular", _self("pa_encoder", "norm", is_triu_mask=1), *qkv, _flags(t, 140), lengths)
    yield Case("alibi", _self("pa_encoder", "alibi"), *qkv, t(4, 140, 140), lengths)
    yield Case("norm_compress", _self("pa_encoder", "norm_compress"), *qkv, _flags(t, 128), lengths)
    for mask in ("alibi_compress", "alibi_compress_sqrt", "alibi_compress_left_align"):
        yield Case(mask, _self("pa_encoder", mask), *qkv, t(256, 256), lengths, slopes)
    for mask, size in (("sliding_window_norm", 140), ("sliding_window_compress", 512)):
        yield Case(mask, _self("pa_encoder", mask, window_size=9), *qkv, t(size, size), lengths)
    yield Case("latent values", _self("pa_encoder", mla_v_head_size=17), *qkv[:2], lengths)


@group()
def self_attention_caches(t: Tensors) -> Iterator[Case]:
    q, new, caches = t(9, 96), (t(9, 48), t(9, 48)), (t(2, 3, 20, 48), t(2, 3, 20, 48))
    places = t.ints([20, 0, 5]), t.ints([4, 0, 5]), t.ints([1])
    yield Case("encoder", _self("encoder", "norm", q_scale=0.5), q, *new, *caches, _flags(t, 20), *places)
    yield Case("bypass", _self("undefined", kvcache_cfg="k_bypass_v_bypass"), q, *caches, *places)
    places = t.ints([20, 1, 7]), t.ints([1, 1, 1]), t.ints([0])
    yield Case("decoder", _with_caches(_self("decoder")), t(3, 96), t(3, 48), t(3, 48), *caches, *places)

    *paged, lengths = paged_cache(t, [150, 9], 16, 2, 24)
    counts, slopes = (t.ints([6, 3]), lengths), t.place(torch.tensor(_SLOPES))
    yield Case("prefix", _self("prefix_encoder", "norm_compress"), q, *paged, _flags(t, 128), *counts)
    for mask in ("alibi_compress", "alibi_compress_sqrt"):
        yield Case(f"prefix, {mask}", _self("prefix_encoder", mask), q, *paged, t(4, 150, 128), *counts, slopes)


def _with_caches(param: atb.SelfAttentionParam) -> Callable[..., Any]:
    """Gives the caches too, so that what was written is compared."""
    operation = atb.Operation(param)
    return lambda *tensors: [*operation.forward(tensors), *tensors[3:5]]


def _paged(**fields: Any) -> atb.PagedAttentionParam:
    return atb.PagedAttentionParam(4, 0.25, 2, **fields)


@group()
def paged_attention_modes(t: Tensors) -> Iterator[Case]:
    q, (k, v, table, lengths) = t(2, 4, 32), paged_cache(t, [300, 9], 8, 2, 32)
    for shape in ((2, 4, 1, 300), (4, 1, 301)):
        yield Case(f"alibi {shape}", _paged(mask_type="mask_type_alibi"), q, k, v, table, lengths, t(*shape))
    for mask, sizes in (("spec", [7, 300]), ("norm", [2, 1, 300])):
        param = _paged(mask_type=f"mask_type_{mask}", calc_type="calc_type_spec")
        yield Case(f"several queries, {mask}", param, t(7, 4, 32), k, v, table, lengths, t(*sizes), t.ints([3, 4]))
    heads_first = (t.place(cache.transpose(1, 2).contiguous()) for cache in (k, v))
    yield Case("heads first", _paged(input_layout="type_bnsd"), q, *heads_first, table, lengths)

    caches = [t.ints(torch.randint(-128, 128, k.shape, generator=t.random), torch.int8) for _ in "kv"]
    descale, offset = t(64, scale=0.01, dtype=torch.float32), t.below(20, 64)
    packed = t.ints(descale.contiguous().view(torch.int32), torch.int64)
    yield Case("int8", _paged(quant_type="type_dequant_fusion"), q, *caches, table, lengths, descale, packed)
    param = _paged(quant_type="type_dequant_fusion", has_quant_offset=True)
    yield Case("int8 with offsets", param, q, *caches, table, lengths, packed, offset, descale, offset)
