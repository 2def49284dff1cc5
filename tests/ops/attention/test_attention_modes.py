"""Every mode of ATB's two attention Params, against one float64 formula that is handed each mode's bias."""

import pytest
import torch

from attending import (
    HEADS,
    KV_HEADS,
    SCALE,
    SLOPES,
    WIDTH,
    alibi,
    atb_mask,
    causal,
    every_dtype,
    folded,
    formula,
    hiding,
    left_alibi,
    paged,
    paged_attention,
    rows,
    self_attention,
    sqrt_alibi,
    top_left,
    triangle,
)
from helpers import assert_close, bits, ints, kernels, randn, refused, threads


class TestRagged:
    LENGTHS = (7, 270, 1)

    def check(self, operation, dtype, mask, bias, *slopes):
        q, ks, vs = randn(278, HEADS, WIDTH, dtype=dtype), rows(self.LENGTHS, dtype), rows(self.LENGTHS, dtype)
        inputs = [q, torch.cat(ks), torch.cat(vs), mask, ints(self.LENGTHS), *slopes]
        assert_close(operation.forward(inputs), formula(q, ks, vs, self.LENGTHS, bias))
        assert kernels(operation, *inputs) == ["attention"]

    @every_dtype
    @pytest.mark.parametrize("leading", [(), (3,), (3, HEADS)], ids=str)
    def test_norm_masks_are_flags_in_bf16_and_added_otherwise(self, dtype, leading):
        hidden = randn(*leading, 272, 272) > 0
        hidden[..., 0] = False
        biases = hiding(hidden if leading else hidden.expand(3, -1, -1))
        self.check(self_attention("PA_ENCODER", "NORM"), dtype, atb_mask(hidden, dtype), top_left(biases))

    def test_an_fp16_norm_mask_may_hold_any_values(self):
        mask = randn(3, 270, 270, dtype=torch.float16)
        self.check(self_attention("PA_ENCODER", "NORM"), torch.float16, mask, top_left(mask))

    @every_dtype
    @pytest.mark.parametrize("leading", [(), (3,)], ids=str)
    def test_alibi_masks_are_always_added(self, dtype, leading):
        mask = randn(*leading, HEADS, 270, 270, dtype=dtype)
        self.check(self_attention("PA_ENCODER", "ALIBI"), dtype, mask, top_left(mask.expand(3, -1, -1, -1)))

    @every_dtype
    @pytest.mark.parametrize(("mask", "size"), [("NORM", 270), ("NORM_COMPRESS", 128)])
    def test_causal_masks(self, dtype, mask, size):
        self.check(self_attention("PA_ENCODER", mask, is_triu_mask=1), dtype, triangle(size, dtype), causal)

    @every_dtype
    @pytest.mark.parametrize(
        ("mask", "bias", "sign"),
        [("", alibi, 1), ("", alibi, -1), ("_SQRT", sqrt_alibi, 1), ("_LEFT_ALIGN", left_alibi, 1)],
    )
    def test_compressed_alibi(self, dtype, mask, bias, sign):
        operation = self_attention("PA_ENCODER", f"ALIBI_COMPRESS{mask}")
        self.check(operation, dtype, triangle(256, dtype), bias, sign * SLOPES)

    @every_dtype
    @pytest.mark.parametrize(("mask", "bias"), [("", alibi), ("_SQRT", sqrt_alibi)])
    def test_a_compressed_alibi_mask_of_128_columns_is_read_and_its_slopes_are_not(self, dtype, mask, bias):
        self.check(self_attention("PA_ENCODER", f"ALIBI_COMPRESS{mask}"), dtype, *folded(bias, 270, dtype), 9 * SLOPES)

    def test_a_whole_sliding_mask_is_read(self):
        mask, operation = randn(270, 270), self_attention("PA_ENCODER", "SLIDING_WINDOW_NORM", window_size=33)
        added = top_left([mask] * 3)
        self.check(operation, torch.float32, mask, lambda s, d: added(s, d) + hiding((d < 0) | (d >= 33)))

    @every_dtype
    @pytest.mark.parametrize(("mask", "size"), [("NORM", 270), ("COMPRESS", 512)])
    def test_sliding_windows(self, dtype, mask, size):
        operation = self_attention("PA_ENCODER", f"SLIDING_WINDOW_{mask}", window_size=33)
        band = atb_mask(1 - torch.ones(size, size).tril().triu(-32), dtype)
        self.check(operation, dtype, band, lambda _, distance: hiding((distance < 0) | (distance >= 33)))

    @every_dtype
    def test_a_triangle_keeps_its_top_left_when_lengths_differ(self, dtype):
        q, ks, vs = randn(11, HEADS, WIDTH, dtype=dtype), rows([3, 9], dtype), rows([3, 9], dtype)
        operation = self_attention("PA_ENCODER", "NORM", is_triu_mask=1, q_scale=7)
        out = operation.forward([q, torch.cat(ks), torch.cat(vs), triangle(9, dtype), ints([[6, 5], [3, 9]])])
        assert_close(out, formula(q, ks, vs, [6, 5], top_left([hiding(triangle(9, dtype) != 0)] * 2)))

    @every_dtype
    def test_latent_attention_takes_its_values_from_the_keys(self, dtype):
        q, ks = randn(12, HEADS, 576, dtype=dtype), rows([5, 7], dtype, 576)
        operation = self_attention("PA_ENCODER", mla_v_head_size=512, qk_scale=0.04)
        out = operation.forward([q.flatten(1), torch.cat(ks).flatten(1), ints([5, 7])])
        assert_close(out, formula(q, ks, [k[..., :512] for k in ks], [5, 7], scale=0.04).flatten(1))


class TestContiguous:
    def inputs(self, dtype, q_lens=(3, 0, 5), ends=(140, 2, 5), layer=1):
        q, k, v = (randn(sum(q_lens), heads * WIDTH, dtype=dtype) for heads in (HEADS, KV_HEADS, KV_HEADS))
        caches = randn(2, 2, 3, 140, KV_HEADS * WIDTH, dtype=dtype)
        return [q, k, v, *caches, ints(ends), ints(q_lens), ints([layer])]

    def truth(self, q, caches, ends, q_lens, bias=lambda *_: 0):
        ks, vs = ([cache[1, b, :end].view(end, KV_HEADS, WIDTH) for b, end in enumerate(ends)] for cache in caches)
        return formula(q.view(-1, HEADS, WIDTH), ks, vs, q_lens.tolist(), bias, 0.5 * SCALE).flatten(1)

    @every_dtype
    @pytest.mark.parametrize(
        ("calc_type", "q_lens"), [("UNDEFINED", (3, 0, 5)), ("ENCODER", (140, 2, 5)), ("DECODER", (1, 1, 1))]
    )
    def test_appends_in_place_and_attends(self, dtype, calc_type, q_lens):
        q, k, v, cache_k, cache_v, ends, counts, layer = self.inputs(dtype, q_lens)
        expected = [cache_k.clone(), cache_v.clone()]
        for cache, new in zip(expected, (k, v), strict=True):
            for b, own in enumerate(new.split(q_lens)):
                cache[1, b, ends[b] - len(own) : ends[b]] = own
        hidden = randn(3, max(q_lens), 140) > 0
        hidden[..., 0] = False
        operation = self_attention(calc_type, "NORM", q_scale=0.5)
        inputs = [q, k, v, cache_k, cache_v, atb_mask(hidden, dtype), ends, counts, layer]
        assert_close(operation.forward(inputs), self.truth(q, expected, ends, counts, top_left(hiding(hidden))))
        assert bits([cache_k, cache_v]) == bits(expected)
        assert kernels(operation, *inputs) == ["layer_cache", "attention"]

    @every_dtype
    def test_bypass_only_reads(self, dtype):
        q, _, _, *caches, ends, counts, layer = self.inputs(dtype)
        before = bits(caches)
        operation = self_attention("UNDEFINED", "NORM_COMPRESS", q_scale=0.5, kvcache_cfg="K_BYPASS_V_BYPASS")
        out = operation.forward([q, *caches, triangle(128, dtype), ends, counts, layer])
        assert_close(out, self.truth(q, caches, ends, counts, causal))
        assert bits(caches) == before

    @pytest.mark.parametrize(
        ("changes", "mask_shape", "message"),
        [
            ({"layer": 2}, (140, 140), r"layer_id: expected an index in \[0, 2\), got 2"),
            ({"ends": (141, 2, 5)}, (150, 150), "token_offset: expected at most 140"),
            ({"ends": (140, 2, 4)}, (140, 140), "token_offset: expected a length that includes the 5 new tokens"),
            ({"q_lens": (3, -1, 5)}, (140, 140), "seq_len: expected a length from 0"),
            ({}, (140, 100), "token_offset: expected at most 100"),
            ({}, (4, 140), "seq_len: expected at most the mask's 4 rows"),
        ],
    )
    def test_bad_values_write_nothing(self, changes, mask_shape, message):
        inputs = self.inputs(torch.float16, **changes)
        before = bits(inputs)
        with refused(message):
            self_attention("ENCODER", "NORM").forward([*inputs[:5], torch.zeros(mask_shape).half(), *inputs[5:]])
        assert bits(inputs) == before


@every_dtype
@pytest.mark.parametrize(
    ("mask", "shape", "bias"),
    [
        ("NORM_COMPRESS", (128, 128), causal),
        ("ALIBI_COMPRESS", (256, 256), alibi),
        ("ALIBI_COMPRESS_SQRT", (256, 256), sqrt_alibi),
    ],
)
def test_prefix_encoder(dtype, mask, shape, bias):
    q, ks, vs = randn(45, HEADS, WIDTH, dtype=dtype), rows([300, 5], dtype), rows([300, 5], dtype)
    *cache, lengths = paged(ks, vs)
    operation = self_attention("PREFIX_ENCODER", mask, is_triu_mask=1, kernel_type="KERNELTYPE_HIGH_PRECISION")
    slopes = [] if bias is causal else [SLOPES]
    out = operation.forward([q, *cache, torch.zeros(shape, dtype=dtype), ints([40, 5]), lengths, *slopes])
    assert_close(out, formula(q, ks, vs, [40, 5], bias))


def test_prefix_encoder_reads_a_compressed_mask_by_position_and_needs_none_to_be_causal():
    q, ks, vs = randn(45, HEADS, WIDTH), rows([300, 5], torch.float32), rows([300, 5], torch.float32)
    (*cache, lengths), counts = paged(ks, vs), ints([40, 5])
    mask, bias = folded(lambda _, distance: randn(HEADS, *distance.shape), 300, torch.float32)
    operation = self_attention("PREFIX_ENCODER", "ALIBI_COMPRESS")
    assert_close(operation.forward([q, *cache, mask, counts, lengths, SLOPES]), formula(q, ks, vs, [40, 5], bias))
    with refused("key lengths: expected at most the mask's 299 rows"):
        operation.forward([q, *cache, mask[:, 1:], counts, lengths, SLOPES])
    out = self_attention("PREFIX_ENCODER", "CAUSAL_MASK").forward([q, *cache, counts, lengths])
    assert_close(out, formula(q, ks, vs, [40, 5], causal))


@every_dtype
class TestPaged:
    LENGTHS = (600, 3, 17)

    def inputs(self, dtype, tokens=3):
        return randn(tokens, HEADS, WIDTH, dtype=dtype), rows(self.LENGTHS, dtype), rows(self.LENGTHS, dtype, 32)

    @pytest.mark.parametrize(
        ("mask_type", "shape"), [("NORM", (3, 1, 601)), ("ALIBI", (3, HEADS, 1, 600)), ("ALIBI", (HEADS, 1, 600))]
    )
    def test_decode_masks_are_added(self, dtype, mask_type, shape):
        (q, ks, vs), mask = self.inputs(dtype), randn(*shape, dtype=dtype)
        out = paged_attention(mask_type=f"MASK_TYPE_{mask_type}").forward([q, *paged(ks, vs), mask])
        assert_close(out, formula(q, ks, vs, 1, top_left(mask if shape[0] == 3 else [mask] * 3)))

    @pytest.mark.parametrize(("mask_type", "shape"), [("SPEC", (9, 600)), ("NORM", (3, 1, 600))])
    def test_several_queries(self, dtype, mask_type, shape):
        (q, ks, vs), mask, counts = self.inputs(dtype, 9), randn(*shape, dtype=dtype), [4, 2, 3]
        operation = paged_attention(mask_type=f"MASK_TYPE_{mask_type}", calc_type="CALC_TYPE_SPEC")
        out = operation.forward([q, *paged(ks, vs), mask, ints(counts)])
        assert_close(out, formula(q, ks, vs, counts, top_left(mask.split(counts) if mask_type == "SPEC" else mask)))

    def test_caches_with_heads_first_are_not_copied(self, dtype):
        q, ks, vs = self.inputs(dtype)
        k, v, *places = paged(ks, vs)
        inputs = [q, k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous(), *places]
        operation = paged_attention(input_layout="TYPE_BNSD")
        assert_close(operation.forward(inputs), formula(q, ks, vs, 1))
        assert kernels(operation, *inputs) == ["attention"]

    @pytest.mark.parametrize("offsets", [False, True])
    @pytest.mark.parametrize("packing", [None, torch.int64, torch.uint64], ids=str)
    def test_int8_caches(self, dtype, offsets, packing):
        q, *floats = self.inputs(dtype)
        stored, meant, vectors = [], [], []
        for sequences in floats:
            shape = sequences[0].shape[1:]
            descale, offset = 0.01 + 0.01 * randn(*shape).abs(), (20 * offsets * randn(*shape)).int()
            stored.append([(40 * values).clamp(-128, 127).to(torch.int8) for values in sequences])
            meant.append([(values.double() + offset) * descale for values in stored[-1]])
            vectors += [(descale.view(torch.int32).to(packing) if packing else descale).flatten()]
            vectors += [offset.flatten()] if offsets else []
        operation = paged_attention(quant_type="TYPE_DEQUANT_FUSION", has_quant_offset=offsets)
        k, v, table, lengths = paged(*stored)
        [out] = operation.forward([q, k, v, table, lengths, *vectors])
        assert_close(out, formula(q, *meant, 1))
        with threads(3):
            assert bits(operation.forward([q[:1], k, v, table[:1], lengths[:1], *vectors])) == bits(out[:1])


def test_alibi_has_the_same_bits_in_prefill_and_decode():
    q, ks, vs = randn(300, HEADS, WIDTH), rows([300], torch.float32), rows([300], torch.float32)
    *cache, length = paged(ks, vs)
    operation = self_attention("PREFIX_ENCODER", "ALIBI_COMPRESS_SQRT")
    whole, last = (
        operation.forward([part, *cache, torch.zeros(256, 256), ints([len(part)]), length, SLOPES])[0]
        for part in (q, q[-1:])
    )
    assert bits(whole[-1:]) == bits(last)


@pytest.mark.parametrize(
    ("calc_type", "mask", "fields", "message"),
    [
        ("PA_ENCODER", "NORM", {"quant_type": 1}, "TYPE_DEQUANT_FUSION is not supported"),
        ("PA_ENCODER", "NORM", {"quant_type": 2}, "out_data_type: ACL_DT_UNDEFINED is not supported"),
        ("PA_ENCODER", "NORM", {"clamp_type": 1, "clamp_min": 1}, "clamp_max: expected at least clamp_min"),
        ("ENCODER", "NORM", {"scale_type": 1}, "SCALE_TYPE_LOGN is not supported with ENCODER"),
        ("ENCODER", "NORM", {"input_layout": 1}, "TYPE_BNSD is not supported with K_CACHE_V_CACHE"),
        ("PA_ENCODER", "NORM", {"kvcache_cfg": 1}, "K_BYPASS_V_BYPASS is not supported with PA_ENCODER"),
        ("PA_ENCODER", "NORM", {"window_size": 4}, "window_size: 4 is not supported with MASK_TYPE_NORM"),
        ("PA_ENCODER", "SLIDING_WINDOW_NORM", {}, "window_size: expected at least 1"),
        ("PA_ENCODER", "UNDEFINED", {"is_triu_mask": 1}, "is_triu_mask: expected 0"),
        ("DECODER", "NORM", {"cache_type": 1}, "CACHE_TYPE_SWA is not supported with MASK_TYPE_NORM"),
        ("PA_ENCODER", "NORM", {"batch_run_status_enable": True}, "batch_run_status_enable: True is not supported"),
        ("DECODER", "NORM", {"mla_v_head_size": 8}, "mla_v_head_size: 8 is not supported with DECODER"),
        ("ENCODER", "ALIBI_COMPRESS", {}, "MASK_TYPE_ALIBI_COMPRESS is not supported with ENCODER"),
        ("PREFIX_ENCODER", "NORM", {}, "MASK_TYPE_NORM is not supported with PREFIX_ENCODER"),
    ],
)
def test_other_self_attention_modes_are_refused_by_name(calc_type, mask, fields, message):
    with refused(message):
        self_attention(calc_type, mask, **fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"compress_type": 3}, "COMPRESS_TYPE_MAX is not supported"),
        ({"quant_type": 3}, "out_data_type: ACL_DT_UNDEFINED is not supported"),
        ({"quant_type": 3, "out_data_type": 1, "has_quant_offset": True}, "has_quant_offset: True is not supported"),
        ({"mask_type": 3}, "MASK_TYPE_SPEC is not supported with CALC_TYPE_UNDEFINED"),
        ({"mask_type": 2, "calc_type": 1}, "MASK_TYPE_ALIBI is not supported with CALC_TYPE_SPEC"),
        ({"calc_type": 1}, "mask_type: expected NORM or SPEC"),
    ],
)
def test_other_paged_modes_are_refused_by_name(fields, message):
    with refused(message):
        paged_attention(**fields)


def test_tensors_that_do_not_fit_the_mode_are_refused():
    q, [k], lengths = randn(4, HEADS, WIDTH), rows([4], torch.float32), ints([4])
    spec = paged_attention(mask_type="MASK_TYPE_SPEC", calc_type="CALC_TYPE_SPEC")
    int8, cache, descale = paged_attention(quant_type=1), paged([k.char()], [k.char()]), torch.ones(KV_HEADS * WIDTH)
    with refused(r"mask: expected shape \[128, 128\]"):
        self_attention("PA_ENCODER", "NORM_COMPRESS").forward([q, k, k, torch.zeros(4, 4), lengths])
    with refused(r"slopes: expected shape \[6\]"):
        self_attention("PA_ENCODER", "ALIBI_COMPRESS").forward([q, k, k, torch.zeros(256, 256), lengths, SLOPES[:2]])
    with refused("mla_v_head_size: expected at most k's 40"):
        self_attention("PA_ENCODER", mla_v_head_size=41).forward([q, k, lengths])
    with refused("mask: expected a row for each of 4 tokens"):
        spec.forward([q, *paged([k], [k]), torch.zeros(3, 4), lengths])
    with refused("key_cache: expected int8"):
        int8.forward([q[:1], *paged([k], [k]), descale, descale])
    with refused(r"v_descale: expected shape \[80\]"):
        int8.forward([q[:1], *cache, descale, descale[:40]])
