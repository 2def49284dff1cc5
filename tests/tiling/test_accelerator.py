"""Each accelerator tiling has one block for each tile that its kernel walks, at sizes that no interpreter reaches."""

import math
from dataclasses import MISSING, fields

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atb_py.tiling.accelerator import ASCEND_910B, H100, programs
from atb_py.tiling.attention.scoring import Scoring
from atb_py.tiling.base.headers import tilings
from atb_py.tiling.base.heads import HeadNorm
from atb_py.tiling.base.platform import ceil_div
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Tiling
from atb_py.tiling.experts.route import ExpertGroups, Scores

from helpers import seeded

KINDS = {kind.kernel: kind for kind in tilings() if kind.tile_accelerator is not Tiling.tile_accelerator}
on_each_device = pytest.mark.parametrize("platform", [H100, ASCEND_910B], ids=lambda platform: platform.kind)


def spec(*shape):
    return TensorSpec(shape, "bfloat16")


def tiled(kernel, platform, given):
    """Fields that are not given, and have no default, are absent."""
    absent = {field.name: None for field in fields(KINDS[kernel]) if field.default is MISSING}
    return KINDS[kernel](**absent | given).tile_accelerator(platform)


def launches(n, width):
    """For n tokens: each kernel's fields, and the axes that its blocks step along, by a variant's size or by one."""
    rows, heads, gapped = spec(n, width), spec(n, 3, width), TensorSpec((n, width + 8), "bfloat16", (2 * width + 16, 1))
    cache = spec(9, 16, 3, width)
    norms = {"norm": HeadNorm(), "encoder_norm": HeadNorm(), "rotary_chunk": 1}
    return {
        "block_copy": ({"key_cache": cache, "value_cache": cache, "dst": TensorSpec([n], "int32")}, {1: 3 * n}),
        "causal_conv": (
            {"x": rows, "weight": spec(4, width), "seq_lens": spec(n)},
            {1: n + 1, "COLUMNS": width},
        ),
        "choose": ({"logits": rows}, {1: n}),
        "coded_rows": ({"weight": spec(1, 5, width), "out": rows}, {1: n, "DEPTH": width}),
        "colwise_mul": ({"mat": rows}, {"ROWS": n, "COLUMNS": 2 * width}),
        "elementwise": ({"out": gapped.dense(), "inputs": (gapped,)}, {"ROWS": n, "COLUMNS": width + 8}),
        "gated_delta_rule": (
            {"k": spec(n, 1, 96), "v": heads, "seq_lens": spec(n)},
            {1: 3 * (n + 1), "COLUMNS": width},
        ),
        "gather": ({"x": spec(1, 2, 5, width), "out": spec(1, 2, n, width)}, {1: 2 * n, "COLUMNS": width}),
        "norm": ({"x": rows}, {"ROWS": n}),
        "norm_rope_concat": ({"streams": (spec(2, n, 3, width), spec(2, 1, 3, width))} | norms, {1: 2 * n}),
        "pad": ({"x": spec(5, width), "out": rows}, {1: n, "COLUMNS": width}),
        "ranked_draw": ({"values": rows}, {1: n}),
        "reshape_and_cache": ({"key": heads}, {1: n}),
        "rope": ({"q": heads, "rotary_chunk": 1}, {1: n}),
        "rope_matrix": ({"x": spec(2, 3, n, width)}, {1: 6, "ROWS": n, "COLUMNS": width}),
        "route": (
            {"logits": spec(n, 64), "experts": spec(n, 2), "groups": ExpertGroups(), "scores": Scores.GIVEN},
            {1: n},
        ),
        "scatter": ({"updates": heads}, {"ROWS": 3 * n, "COLUMNS": width}),
        "shortlist": ({"probs": rows}, {1: n}),
        "softmax": ({"x": rows}, {"ROWS": n}),
        "sort": ({"x": rows, "values": spec(n, 1)}, {"ROWS": n}),
        "strided_copy": ({"out": gapped.dense(), "x": gapped}, {"ROWS": n, "COLUMNS": width + 8}),
        "swiglu": ({"x": spec(n, 2 * width), "out": rows}, {"ROWS": n, "COLUMNS": width}),
        "trig": ({"x": spec(n)}, {"COLUMNS": n}),
        "unpad": ({"input_ids": rows}, {1: n}),
        "weighted_sum": ({"parts": heads, "out": rows}, {1: n, "COLUMNS": width}),
    }


def test_every_tiling_is_covered_here():
    assert {*launches(1, 1), "attention", "expert_tiles", "product"} == set(KINDS)


@on_each_device
@settings(seeded, max_examples=60)
@given(st.integers(2, 3000) | st.integers(2, 2**40), st.integers(1, 20_000))
def test_a_block_for_each_tile_and_one_variant_for_any_tokens(platform, tokens, width):
    for kernel, (given_fields, axes) in launches(tokens, width).items():
        tiling = tiled(kernel, platform, given_fields)
        steps = {1: 1, **dict(tiling.variant)}
        assert tiling.blocks == math.prod(ceil_div(size, steps[step]) for step, size in axes.items()), kernel
        assert all(steps[step].bit_count() == 1 for step in axes), "Triton's tiles are powers of two"
        assert 1 <= programs(platform, tiling.blocks) <= min(tiling.blocks, 2**31 - 1)
        assert tiling.variant == tiled(kernel, platform, launches(2, width)[kernel][0]).variant, kernel


@on_each_device
@settings(seeded, max_examples=60)
@given(st.lists(st.integers(0, 300), min_size=1, max_size=9), st.integers(0, 40), st.integers(1, 80))
def test_attention_has_a_block_for_each_tile_of_any_lengths(platform, lengths, unowned, group):
    tokens, counts = sum(lengths) + unowned, TensorSpec([len(lengths)], "int32")
    q, kv = spec(1, tokens, 2 * group, 128), spec(1, 4096, 2, 128)
    given_fields = {"q": q, "k": kv, "v": kv, "q_lens": counts, "kv_lens": counts, "scoring": Scoring()}
    tiling = tiled("attention", platform, given_fields)
    steps = dict(tiling.variant)
    query_tiles, rest = divmod(tiling.blocks, tiling.splits * 2 * ceil_div(group, steps["HEADS"]))
    assert rest == 0
    assert query_tiles >= sum(ceil_div(length, steps["TOKENS"]) for length in [*lengths, unowned])
    assert tiling.splits <= steps["SPLITS"]
    assert tiling.finish_blocks == (tokens * 2 * group if tiling.splits > 1 else 0)


@settings(seeded, max_examples=60)
@given(st.lists(st.integers(0, 300), min_size=2, max_size=40), st.integers(1, 500), st.booleans())
def test_one_of_a_products_launches_has_a_block_for_each_tile_of_any_choices(counts, width, grouped):
    """The last count is that of the ids which are out of range."""
    rows, matrices = sum(counts), len(counts) - 1 if grouped else 1
    given_fields = {"x": spec(1, rows, 64), "weight": spec(matrices, width, 64), "out": spec(1, rows, width)}
    given_fields |= {"tiles": spec(rows, 3)} if grouped else {}
    idle, busy = sorted((tiled("product", H100, given_fields | {"few": few}) for few in (1, 0)), key=lambda t: t.blocks)
    steps = dict(busy.variant)
    down, rest = divmod(busy.blocks, ceil_div(width, steps["COLUMNS"]))
    assert (idle.blocks, rest) == (0, 0)
    assert rows >= down >= sum(ceil_div(count, steps["ROWS"]) for count in (counts if grouped else [rows]))
    if grouped and rows:
        assert tiled("expert_tiles", H100, {"experts": spec(1, rows), "matrices": matrices}).rows == steps["ROWS"]
