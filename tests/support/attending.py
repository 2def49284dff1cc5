"""One float64 formula for every mode of attention, and the makers of its inputs."""

import math

import pytest
import torch

import atb_py as atb

from helpers import ints, randn

HEADS, KV_HEADS, WIDTH, SCALE = 6, 2, 40, 0.2
SLOPES = 2.0 ** -torch.arange(1.0, HEADS + 1)

every_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)


def formula(q, ks, vs, q_lens, bias=lambda *_: 0, scale=SCALE):
    """bias(sequence, distance [queries, keys]) is added to the scores. The last query stands at the last key."""
    out = []
    for s, (own, k, v) in enumerate(zip(q.double().split(q_lens), ks, vs, strict=True)):
        distance = torch.arange(len(k) - len(own), len(k)).double()[:, None] - torch.arange(len(k))
        shared = torch.arange(HEADS) // (HEADS // KV_HEADS)
        scores = torch.einsum("ihd,jhd->hij", own, k.double()[:, shared]) * scale + bias(s, distance)
        out.append(torch.einsum("hij,jhd->ihd", scores.softmax(2), v.double()[:, shared]))
    return torch.cat(out)


def hiding(hidden):
    return torch.where(hidden, -math.inf, 0.0)


def causal(_, distance):
    return hiding(distance < 0)


def alibi(_, distance):
    return causal(_, distance) - SLOPES[:, None, None] * distance


def sqrt_alibi(_, distance):
    return causal(_, distance) - SLOPES[:, None, None] * distance.abs().sqrt()


def left_alibi(_, distance):
    return causal(_, distance) + SLOPES[:, None, None].double() * torch.arange(distance.shape[1])


def folded(bias, size, dtype):
    """ATB's compressed ALiBi mask [H, S, 128], and the bias that it stands for once it is rounded."""
    mask = bias(0, torch.arange(size).double()[:, None] - torch.arange(128)).clamp(min=-10000).to(dtype)

    def unfolded(_, distance):
        keys = torch.arange(distance.shape[1])
        return causal(_, distance) + mask[:, (distance.long() + keys % 128).clamp(min=0), keys % 128].double()

    return mask, unfolded


def top_left(biases):
    return lambda s, distance: biases[s][..., : len(distance), : distance.shape[1]].double()


def atb_mask(hidden, dtype):
    return (hidden * (1 if dtype == torch.bfloat16 else -10000)).to(dtype)


def triangle(size, dtype):
    return atb_mask(torch.ones(size, size).triu(1), dtype)


def self_attention(calc_type, mask="UNDEFINED", **fields):
    fields = {"head_num": HEADS, "kv_head_num": KV_HEADS, "qk_scale": SCALE, "calc_type": calc_type} | fields
    return atb.Operation(atb.SelfAttentionParam(mask_type=f"MASK_TYPE_{mask}", **fields))


def paged_attention(**fields):
    return atb.Operation(atb.PagedAttentionParam(HEADS, SCALE, KV_HEADS, **fields))


def rows(lengths, dtype, width=WIDTH):
    """Each sequence's keys or values."""
    return [randn(length, KV_HEADS, width, dtype=dtype) for length in lengths]


def paged(ks, vs, size=16):
    """The caches, their block table and the lengths. Sequences take turns at the blocks, from the last."""
    count, lengths = len(ks), [len(k) for k in ks]
    blocks = count * math.ceil(max(lengths) / size)
    table = torch.arange(blocks, dtype=torch.int32).flip(0).view(-1, count).T
    caches = []
    for sequences in (ks, vs):
        filler = math.nan if sequences[0].is_floating_point() else 127
        caches.append(torch.full((blocks, size, *sequences[0].shape[1:]), filler, dtype=sequences[0].dtype))
        for own, values in zip(table, sequences, strict=True):
            positions = torch.arange(len(values))
            caches[-1][own[positions // size], positions % size] = values
    return [*caches, table, ints(lengths)]
