"""The modes that only SelfAttentionParam and PagedAttentionParam reach."""

from collections.abc import Iterator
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
        yield Case(mask, _self("pa_encoder", mask, window_size=9), *qkv, _flags(t, size), lengths)
    yield Case("latent values", _self("pa_encoder", mla_v_head_size=17), *qkv[:2], lengths)


@group()
def self_attention_caches(t: Tensors) -> Iterator[Case]:
    q, new, caches = t(9, 96), (t(9, 48), t(9, 48)), (t(2, 3, 20, 48), t(2, 3, 20, 48))
    places = t.ints([20, 0, 5]), t.ints([4, 0, 5]), t.ints([1])
    yield Case("encoder", _self("encoder", "norm", q_scale=0.5), q, *new, *caches, _flags(t, 20), *places)
    yield Case("bypass", _self("undefined", kvcache_cfg="k_bypass_v_bypass"), q, *caches, *places)
    places = t.ints([20, 1, 7]), t.ints([1, 1, 1]), t.ints([0])
    yield Case("decoder", _self("decoder"), t(3, 96), t(3, 48), t(3, 48), *caches, *places, written=(3, 4))

    *paged, lengths = paged_cache(t, [150, 9], 16, 2, 24)
    counts, slopes = (t.ints([6, 3]), lengths), t.place(torch.tensor(_SLOPES))
    yield Case("prefix", _self("prefix_encoder", "norm_compress"), q, *paged, _flags(t, 128), *counts)
    for mask in ("alibi_compress", "alibi_compress_sqrt"):
        yield Case(f"prefix, {mask}", _self("prefix_encoder", mask), q, *paged, t(4, 150, 128), *counts, slopes)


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

    caches = [t.int8s(*k.shape) for _ in "kv"]
    descale, offset = t(64, scale=0.01, dtype=torch.float32), t.below(20, 64)
    packed = t.ints(descale.contiguous().view(torch.int32), torch.int64)
    yield Case("int8", _paged(quant_type="type_dequant_fusion"), q, *caches, table, lengths, descale, packed)
    param = _paged(quant_type="type_dequant_fusion", has_quant_offset=True)
    yield Case("int8 with offsets", param, q, *caches, table, lengths, packed, offset, descale, offset)


@group(torch.float16)
def rarer_attention_modes(t: Tensors) -> Iterator[Case]:
    clamped = _self("pa_encoder", clamp_type=1, clamp_min=-0.5, clamp_max=0.7, scale_type=1)
    yield Case("clamp and logN", clamped, t(9, 4, 8), t(9, 2, 8), t(9, 2, 8), t.ints([2, 7]), t.scales(1, 7))
    qkv = t(2, 4, 5, 8), t(2, 2, 7, 8), t(2, 2, 7, 8)
    yield Case("heads first", _self("pa_encoder", input_layout=1), *qkv, t.ints([[5, 2], [3, 7]]))
    qkv, unused = (t.int8s(9, 4, 8), t.int8s(9, 2, 8), t.int8s(9, 2, 8)), t.below(1, 4)
    scales = t.scales(1e-3, 4), unused, t.scales(1e-3, 4), unused, t.scales(1 / 127, 4)
    yield Case("int8", _self("pa_encoder", quant_type=2, out_data_type=1), *qkv, t.ints([2, 7]), *scales)

    ring = _self("decoder", "sliding_window_norm", window_size=5, cache_type=1, batch_run_status_enable=True)
    new, places = (
        (t(3, 32), t(3, 16), t(3, 16)),
        (t.ints([12, 3, 2]), t.ints([1, 1, 1]), t.ints([0]), t.ints([1, 0, 1])),
    )
    yield Case("ring", ring, *new, t(3, 5, 16), t(3, 5, 16), *places, written=(3, 4))

    k, v, table, lengths = paged_cache(t, [140, 9, 3, 20], 8, 1, 8)
    by_head = _paged(compress_type=2, scale_type=1, q_scale=0.5)
    yield Case("compressed", by_head, t(2, 4, 8), k, v, table, lengths, t.scales(1, *k.shape[:2]), t.scales(1, 2))
    latent = atb.PagedAttentionParam(4, 0.25, 1, "mask_type_norm", calc_type=1, mla_v_head_size=5)
    yield Case("latent", latent, t(7, 4, 8), k, table[1:], lengths[1:], t(20, 20), t.ints([2, 3, 2]))

    razor = atb.RazorFusionAttentionParam(1, 1, 0.3, 130, 128, 128, 1, 2, 3, 5)
    yield Case("razor", razor, t(133, 8), t(265, 8), t(265, 8))
    keys, sizes = (t(3, 6, 16), t(3, 6, 16), t(2, 9, 16), t(2, 9, 16)), ([1, 1, 1], [11, 4, 3], [0, -1, 1], [9, 3])
    yield Case("relay", atb.RelayAttentionParam(4, 0.3, 2), t(3, 32), *keys, t(1), *map(t.ints, sizes))
