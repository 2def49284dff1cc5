"""Plans on Ascend with torch_npu alone, whose operators are held to the wheel and to their documented limits."""

import json
import math
import re
import warnings
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from coded_weights import every_kind, graph_of, quantized
from npu_wheel import on_ascend
from safetensors.torch import save_file
from torch.utils._python_dispatch import _get_current_dispatch_mode
from waits import Waits

import atb_py as atb
from atb_py.check.case import Tensors
from atb_py.check.cases.attention import paged_cache
from atb_py.check.interpreter import in_float64
from atb_py.check.models import SIZES, random_weights
from atb_py.check.run import run_group
from atb_py.graphs.ir.constants import CodedConstant
from atb_py.kernels.known_values import knowing
from atb_py.models.families.choosing import WRITTEN
from atb_py.models.generation.layout import Layout
from atb_py.tiling.base.spec import TensorSpec

from helpers import assert_close, every_group, ints, kernels, randn, refused
from quantized_folders import compressed, save_quantized
from simulated import CPU, ON_ASCEND
from tiny_models import logits_of, prompts, random_model, small_config

pytestmark = [
    pytest.mark.skipif(not ON_ASCEND, reason="needs the wheel of torch-npu"),
    pytest.mark.filterwarnings("ignore:atb-py. Triton is missing"),
]
bf16 = partial(randn, dtype=torch.bfloat16)
ATTENTION = "npu_fused_infer_attention_score_v2"


@pytest.fixture(autouse=True)
def vendor(monkeypatch):
    with on_ascend(monkeypatch, triton=False) as stand_in:
        yield stand_in


def assert_right(function, *inputs, by):
    """`by` is the operators of torch_npu that the plan must use, in order."""
    truths, graph = [truth for truth, _ in in_float64(function, *inputs)], atb.graph(function)
    assert [kernel.removeprefix("npu: ") for kernel in kernels(graph, *inputs) if "npu" in kernel] == by
    assert_close(graph(*inputs), truths)


@every_group
def test_case_list(group):
    outcomes = run_group(group, CPU, turn=2)
    assert [f"{outcome.case}: {outcome.problem}" for outcome in outcomes if outcome.problem] == []


def caches(lengths, *, by_heads=False, size=32, heads=2, width=64):
    """Unused slots hold NaN."""
    k, v, table, lens = paged_cache(Tensors(torch.bfloat16, CPU), lengths, size, heads, width)
    k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) if by_heads else x.contiguous() for x in (k, v))
    return k, v, table, lens


@pytest.mark.parametrize("by_heads", [False, True])
@pytest.mark.parametrize("window", [None, 40])
def test_a_mixed_batch_is_one_call_for_each_prompt_and_each_run_of_decodes(vendor, by_heads, window):
    attend = partial(atb.paged_attention, window=window)
    memory, starts = caches([100, 0, 7, 150, 9, 33, 5], by_heads=by_heads), ints([0, 1, 2, 3, 53, 53, 54, 59])
    assert_right(
        lambda q, *rest: attend(q, *rest[:4], query_start_loc=rest[4]),
        bf16(61, 4, 64),
        *memory,
        starts,
        by=["paged attention"],
    )
    assert vendor.called[ATTENTION] == 4


def test_sequences_that_share_more_pages_than_there_are_blocks_go_apart(vendor):
    memory = bf16(3, 32, 2, 64), bf16(3, 32, 2, 64), ints([[0, 1], [0, 2], [0, 0]]), ints([40, 64, 20])
    assert_right(atb.paged_attention, bf16(3, 4, 64), *memory, by=["paged attention"])
    assert vendor.called[ATTENTION] == 2


@pytest.mark.parametrize("wild", [-(2**31), -2, 1000, 2**31 - 1])
@pytest.mark.parametrize("place", range(3))
def test_one_bad_sequence_leaves_the_one_before_it_right(place, wild):
    q, keys, values = bf16(3, 2, 16), bf16(2, 16, 1, 16), bf16(2, 16, 1, 16)
    table, lengths, starts = batch = ints([[0], [1]]), ints([16, 3]), ints([0, 1, 3])
    batch[place][-1] = wild
    truth = (q[0].double() @ keys[0, :, 0].double().T / 4).softmax(-1) @ values[0, :, 0].double()
    assert_close(atb.paged_attention(q, keys, values, table, lengths, query_start_loc=starts)[0], truth)


@pytest.mark.parametrize(
    ("queries", "options"), [(9, {}), (9, {"causal": True}), (9, {"window": 4}), (1, {"window": 4})]
)
def test_dense_attention(queries, options):
    assert_right(partial(atb.attention, **options), bf16(2, 4, queries, 32), *bf16(2, 2, 2, 20, 32), by=["attention"])


@pytest.mark.parametrize(("shape", "by"), [((2, 1, 9, 20), ["attention"]), ((20,), ["attention"]), ((4, 9, 20), [])])
def test_a_mask_that_all_heads_share(shape, by):
    mask = randn(*shape) > 0
    mask.view(-1, 20)[3:4] = False
    assert_right(atb.attention, bf16(2, 4, 9, 32), *bf16(2, 2, 2, 20, 32), mask, by=by)


@pytest.mark.parametrize(("size", "heads"), [(128, 16), (32, 20)])
def test_latent_attention(size, heads):
    latents, _, *places = caches([130, 0, 9], size=size, heads=1, width=576)
    inputs = (
        bf16(3, heads, 512),
        bf16(3, heads, 64),
        latents[..., :512].contiguous(),
        latents[..., 512:].contiguous(),
        *places,
    )
    operation = atb.Operation(atb.MultiLatentAttentionParam(heads, 0.04, 1, cache_mode="krope_ctkv"))
    assert_right(lambda *tensors: operation.forward(tensors), *inputs, by=["paged attention"])


@pytest.mark.parametrize(
    ("width", "size", "dtype", "options"),
    [
        (24, 32, torch.bfloat16, {}),
        (64, 24, torch.bfloat16, {}),
        (64, 32, torch.float32, {}),
        (64, 32, torch.bfloat16, {"soft_cap": 2.0}),
    ],
)
def test_attention_beyond_the_limits_is_left_to_others(width, size, dtype, options):
    k, v, *places = caches([30], size=size, width=width)
    assert_right(
        partial(atb.paged_attention, **options), bf16(1, 4, width).to(dtype), k.to(dtype), v.to(dtype), *places, by=[]
    )


@pytest.mark.parametrize("slots", [[37, -1, 0, 64, 5], [-1] * 5])
@pytest.mark.parametrize(("width", "rotated"), [(64, 64), (192, 128)])
def test_rope_and_the_cache_write_skip_tokens_without_a_slot(width, rotated, slots):
    gamma, memory = randn(width), bf16(2, 3, 2, 2, 32, width)[:, 1].permute(1, 0, 3, 2, 4)

    def block(qkv, cos, sin, keys, values, slots):
        q, k, v = qkv.split([4, 2, 2], 1)
        q, k = atb.rope(atb.rms_norm(q, gamma), atb.rms_norm(k, gamma), cos, sin)
        return q, *atb.reshape_and_cache(k, v, keys, values, slots)

    inputs, graph = (bf16(5, 8, width), randn(5, rotated).cos(), randn(5, rotated).sin(), *memory), atb.graph(block)
    truths = in_float64(block, *inputs, ints([slot if slot < 64 else -1 for slot in slots]))
    assert kernels(graph, *inputs, ints(slots)) == ["npu: rope", "torch: cache places", *["npu: scatter_nd_update"] * 2]
    assert_close(graph(*inputs, ints(slots)), [truth for truth, _ in truths])


def test_a_norm_and_a_rope_that_are_spelled_out_reach_the_operators():
    gamma = randn(64)

    def block(x, cos, sin):
        x = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gamma
        return x * cos[:, None] + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin[:, None]

    assert_right(block, randn(5, 3, 64), randn(5, 64).cos(), randn(5, 64).sin(), by=["rms_norm", "rope"])


def test_a_constant_weight_is_held_as_nz_and_the_setting_is_put_back(vendor):
    weight, bias = bf16(48, 64), bf16(48)
    assert_right(lambda x: atb.swiglu(atb.linear(x, weight, bias) / 16), bf16(5, 64), by=["swiglu"])
    assert vendor.called["NZ"] == 1
    assert not vendor.npu.config.allow_internal_format


def test_an_int8_product_with_too_many_columns_goes_in_pieces(vendor):
    x, weight, bias = bf16(2, 16), bf16(70000, 16), randn(70000)
    result, truth = (
        atb.graph(lambda x: atb.linear(x, weight, bias), quantize="int8")(x),
        x.float() @ weight.float().T + bias,
    )
    assert vendor.called["npu_weight_quant_batchmatmul"] == 3
    assert (result - truth).norm() < 0.01 * truth.norm()


def in_four_bits(values):
    """Integers, with -8 in each group of 32. Times a power of two for each group, 4 bits hold them exactly."""
    return values.round().clamp(-7, 7).index_fill(1, torch.arange(0, values.shape[1], 32), -8)


def product(x, weight, experts):
    return atb.grouped_linear(x, weight, ints([[2, 0]] * len(x))) if experts else atb.linear(x, weight)


def truth_of_a_product(x, weight):
    return torch.einsum(
        "td,...nd->t...n", x.double(), weight.double()[[2, 0]] if weight.dim() == 3 else weight.double()
    )


@pytest.mark.parametrize("shape", [(1100, 96), (40, 32), (3, 40, 96), (3, 40, 32)])
def test_int4_rounds_each_group(vendor, shape):
    rows, depth = math.prod(shape[:-1]), shape[-1]
    steps = 2.0 ** -(torch.arange(rows)[:, None] % 3 + torch.arange(depth) // 32 + 3)
    x, weight = bf16(3, depth), (in_four_bits(randn(rows, depth) * 3) * steps).bfloat16().view(shape)
    result = atb.graph(lambda x: product(x, weight, shape[:-2]), quantize="int4")(x)
    assert vendor.called["npu_convert_weight_to_int4pack"]
    assert torch.equal(result, truth_of_a_product(x, weight).bfloat16())


@pytest.mark.parametrize("shape", [(40, 72), (3, 36, 64)])
def test_a_weight_that_int4_cannot_hold_keeps_eight_bits_and_says_so(vendor, shape):
    x, weight = bf16(3, shape[-1]), bf16(*shape)
    with pytest.warns(UserWarning, match=re.escape(f"a weight of {list(shape)} keeps 8 bits")):
        result, truth = (
            atb.graph(lambda x: product(x, weight, shape[:-2]), quantize="int4")(x),
            truth_of_a_product(x, weight),
        )
    assert not vendor.called["npu_convert_weight_to_int4pack"]
    assert (result - truth).norm() < 0.02 * truth.norm()


# The kinds of file whose codes are kept, and whether those of experts are too.
KEPT = {
    "4 bits": True,
    "4 bits, with zero points": True,
    "5 bits, with mins": False,
    "8 bits, with zero points": False,
    "int8, by rows": True,
    "a table": False,
    "a small table": False,
}


@every_kind
@pytest.mark.parametrize("matrices", [(), (3,)])
def test_a_file_s_codes_are_kept_or_a_warning_says_that_they_are_widened(kind, matrices):
    (constant, values), x = quantized(kind, *matrices, 40, 768), randn(3, 768, dtype=torch.float16)
    weight, truth = (
        CodedConstant(TensorSpec(values.shape, x.dtype), constant.coding, constant.stored),
        truth_of_a_product(x, values),
    )
    is_kept = KEPT.get(kind, False) if matrices else kind in KEPT
    with warnings.catch_warnings(record=True, action="always") as said:
        result = graph_of(lambda x: product(x, weight, matrices))(x)
    assert (result - truth).norm() < 2e-3 * truth.norm()
    assert any("holds a quantized weight widened" in str(warning.message) for warning in said) != is_kept


def test_a_group_without_a_scale_keeps_its_minimum():
    constant, _ = quantized("5 bits, with mins", 16, 64)
    coded, x = constant.stored(), randn(3, 64, dtype=torch.float16)
    coded.scales[:, 0], coded.scales[0, 1], coded.mins[0, 1], coded.mins[1, 0] = 0, 1e-7, 0.5, 0
    weight = CodedConstant(TensorSpec((16, 64), x.dtype), coded.coding, lambda: coded)
    assert_close(graph_of(lambda x: atb.linear(x, weight))(x), truth_of_a_product(x, coded.dequantized()))


def test_experts_with_any_activation_are_quantized():
    x, weight = bf16(3, 32), bf16(4, 48, 32) / 6

    def gated(x, experts):
        return atb.grouped_linear(x, weight, experts, swiglu=True, activation="gelu", limit=2.0)

    graph, experts = atb.graph(gated, quantize="int8"), ints([[3, 0]] * 3)
    [(truth, _)] = in_float64(gated, x, experts)
    assert kernels(graph, x, experts) == ["torch: sort by expert", "npu: grouped_matmul", "torch: elementwise"]
    assert (graph(x, experts) - truth).norm() < 0.03 * truth.norm()


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_experts_are_sorted_once_and_a_bad_one_gives_zeros(quantize):
    gate_up, down, bias = bf16(4, 64, 32) / 6, bf16(4, 32, 32) / 5, bf16(4, 32)

    if quantize == "int4":
        gate_up, down = (in_four_bits(weight.flatten(0, 1) * 16).view_as(weight) / 16 for weight in (gate_up, down))

    def mixture(x, experts):
        return atb.grouped_linear(atb.grouped_linear(x, gate_up, experts, swiglu=True), down, experts, bias=bias)

    inputs, graph = (
        (bf16(3, 32), ints([[3, 0], [-1, 3], [1, 4]])),
        atb.graph(mixture, quantize=quantize, precision="fast"),
    )
    [(truth, _)] = in_float64(mixture, *inputs)
    assert kernels(graph, *inputs) == [
        "torch: sort by expert",
        "npu: grouped_matmul",
        "npu: swiglu",
        "npu: grouped_matmul",
    ]
    assert (graph(*inputs) - truth).norm() < 0.02 * truth.norm()
    assert not graph(*inputs)[[1, 2], [0, 1]].any()


def test_a_replay_follows_the_lengths_and_launches_directly_for_a_prompt(vendor):
    def attend(q, k, v, table, lengths, starts):
        return atb.paged_attention(q, k, v, table, lengths, query_start_loc=starts, window=40)

    inputs = bf16(2, 4, 64), *caches([100, 70]), ints([0, 1, 2])
    replay = atb.graph(attend).setup(inputs).bind(inputs)
    for lengths, starts in (([100, 70], 1), ([33, 69], 1), ([0, 5], 1), ([50, 9], 2), ([99, 64], 1)):
        inputs[4].copy_(ints(lengths))
        inputs[5][1] = starts
        assert_close(replay(), in_float64(attend, *inputs)[0][0])
    assert [graph.replays for graph in vendor.graphs] == [3]


def test_lengths_that_the_plan_changes_keep_it_from_being_captured(vendor):
    def attend(q, k, v, table, lengths):
        return atb.paged_attention(q, k, v, table, lengths.sub_(1))

    inputs = bf16(1, 4, 64), *caches([30])
    replay = atb.graph(attend).setup(inputs).bind(inputs)
    for _ in range(2):
        truth = in_float64(attend, *inputs)[0][0]
        assert_close(replay()[0], truth)
    assert not vendor.graphs


def test_lengths_that_the_plan_changes_are_not_taken_from_the_caller():
    def attend(q, k, v, table, lengths):
        return atb.paged_attention(q, k, v, table, lengths.sub_(9))

    inputs = bf16(1, 4, 64), *caches([30])
    truth = in_float64(attend, *inputs)[0][0]
    with knowing((inputs[4], [30])):
        assert_close(atb.graph(attend)(*inputs), truth)


def test_a_capture_that_fails_to_end_leaves_no_mode_behind(vendor):
    inputs, vendor.end_capture = (bf16(1, 4, 64), *caches([30])), Mock(side_effect=RuntimeError("no stream"))
    replay = atb.graph(atb.paged_attention).setup(inputs).bind(inputs)
    replay()
    assert vendor.end_capture.called
    assert _get_current_dispatch_mode() is None
    assert_close(replay()[0], in_float64(atb.paged_attention, *inputs)[0][0])


def test_a_capture_that_could_not_follow_the_lengths_is_refused(vendor):
    inputs = bf16(1, 4, 64), *caches([30])
    atb.paged_attention(*inputs)
    with refused("only `plan.bind` can capture it"), vendor.npu.graph(vendor.npu.NPUGraph()):
        atb.paged_attention(*inputs)


def assert_like(model, given, results):
    for prompt, result in zip(given, results, strict=True):
        truths = logits_of(model, prompt + result.token_ids)[len(prompt) - 1 : -1].log_softmax(1)
        misses = [
            abs(value - truth[token])
            for found, truth in zip(result.logprobs, truths, strict=True)
            for token, value in found.items()
        ]
        assert sum(misses) / len(misses) < 0.1


@pytest.mark.parametrize(
    ("family", "fields", "quantize"),
    [
        ("qwen3", {}, None),
        ("qwen2", {}, "int8"),
        ("mistral", {}, None),
        ("llama", {}, "int4"),
        ("mixtral", {"num_experts_per_tok": 8}, None),
    ],
)
def test_a_model_decodes_in_one_graph(vendor, tmp_path, family, fields, quantize):
    model = random_model(
        small_config(
            family,
            num_hidden_layers=2,
            hidden_size=128,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=64,
            **fields,
        )
    )
    for name, weight in model.named_parameters():
        if quantize == "int4" and name.endswith("proj.weight"):
            weight.copy_(in_four_bits(weight * 16) / 16)
    model.bfloat16().save_pretrained(tmp_path)
    llm, given = atb.LLM(tmp_path, quantize=quantize, kv_cache_bytes=1 << 19), prompts(30, 1, 7)
    results = llm.generate(given, max_new_tokens=6, ignore_eos=True, logprobs=20)
    assert_like(model.float(), given, results)
    assert sum(graph.replays + 1 for graph in vendor.graphs) == 5
    steps = [launch.kernel for launch in llm._stepper.plan().launches]
    assert steps.count("torch: lengths to the host") == steps.count("torch: cache places") == 1
    assert steps.count("npu: paged attention") == steps.count("npu: rope") == 2


@pytest.mark.filterwarnings("error:.*(widened|step by step)")
def test_a_quantized_model_decodes_from_its_codes(vendor, tmp_path):
    random_model(small_config("llama", num_hidden_layers=1, hidden_size=128)).half().save_pretrained(
        tmp_path / "floats"
    )
    scheme = compressed("pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False)
    model = save_quantized(tmp_path / "floats", tmp_path / "codes", *scheme)
    llm, given = atb.LLM(tmp_path / "codes", kv_cache_bytes=1 << 19), prompts(9, 1)
    assert_like(model.float(), given, llm.generate(given, max_new_tokens=3, ignore_eos=True, logprobs=20))
    assert [launch.kernel for launch in llm._stepper.plan().launches].count("npu: quantized matmul") == 4
    assert [graph.replays for graph in vendor.graphs] == [1]


def test_deepseek_attends_by_the_operator(vendor, tmp_path):
    """With so few blocks, the first prompt's queries go in several runs."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "num_attention_heads": 3}
    config = small_config("deepseek_v3", num_hidden_layers=1, num_key_value_heads=3, **sizes)
    model, given = random_model(config), prompts(40, 1, 7)
    model.model.layers[0].self_attn.kv_b_proj.weight.div_(4)
    model.bfloat16().save_pretrained(tmp_path)
    llm = atb.LLM(tmp_path, dtype="float16", kv_cache_bytes=1 << 19)
    assert [spec.paged for spec in llm._stepper.decoder.layer_specs] == [((1, 512), (1, 64))]
    assert_like(model.float(), given, llm.generate(given, max_new_tokens=4, ignore_eos=True, logprobs=20))
    assert "npu: paged attention" in [launch.kernel for launch in llm._stepper.plan().launches]
    assert sum(graph.replays + 1 for graph in vendor.graphs) == 3


def test_pages_that_are_carved_from_another_s_buffer_reach_the_operator():
    """As under vllm-ascend."""
    config = {"model_type": "llama", **SIZES}
    decoder = atb.Decoder(config, random_weights(config), dtype="bfloat16")
    pages = torch.zeros(3, 128 * decoder.kv_spec.bytes_per_token // 2, dtype=torch.bfloat16)
    kv = Layout(decoder.layer_specs, 0, by_layers=True).carve_pages(pages, 128)
    batch = atb.Batch(ints([5]), ints([0]), ints([0, 1]), ints([1]), ints([[2]]), ints([256]))
    assert kernels(decoder.body, batch, kv).count("npu: paged attention") == 2


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("family", WRITTEN)
def test_the_host_waits_only_for_the_tokens(vendor, monkeypatch, tmp_path, family, quantize):
    """The stand-in for a graph refuses any wait within it, so this counts those around a replay."""
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    config = {"model_type": family, **SIZES, **experts, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(random_weights(config), tmp_path / "model.safetensors")
    llm = atb.LLM(tmp_path, dtype="bfloat16", quantize=quantize, kv_cache_bytes=1 << 19)
    requests = llm._requests([[1, 2], [3], [4]], {"max_new_tokens": 9, "top_p": 0.9})
    with llm._turns.running(requests):
        llm._turns.wait(requests[0], lambda: requests[0].has_generated(2))
        [graph] = vendor.graphs
        monkeypatch.setattr(graph, "runs", [])
        with Waits() as waits:
            llm._turns.wait(requests[0], lambda: requests[0].has_generated(3))
    assert (waits.seen, graph.replays) == ({"tolist": 1}, 1)
    assert [call["actual_seq_kvlen"] for call in graph.updatable] == [[4, 3, 3, 0]]
    assert bool(vendor.called["npu_convert_weight_to_int4pack"]) == (quantize == "int4")
