"""Plans on Ascend with torch_npu alone, whose operators are held to the wheel and to their documented limits."""

from functools import partial

import pytest
import torch
from npu_wheel import on_ascend

import atb_py as atb
from atb_py.check.case import Tensors
from atb_py.check.cases.attention import paged_cache
from atb_py.check.interpreter import in_float64
from atb_py.check.run import run_group

from helpers import assert_close, every_group, ints, kernels, randn, refused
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
    """Without a kernel for a chain, each of its steps is a launch, and rounds."""
    outcomes = (outcome for outcome in run_group(group, CPU, turn=2) if not outcome.case.startswith("a tree"))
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


def test_latent_attention():
    latents, _, *places = caches([130, 0, 9], size=128, heads=1, width=576)
    inputs = (
        bf16(3, 16, 512),
        bf16(3, 16, 64),
        latents[..., :512].contiguous(),
        latents[..., 512:].contiguous(),
        *places,
    )
    operation = atb.Operation(atb.MultiLatentAttentionParam(16, 0.04, 1, cache_mode="krope_ctkv"))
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


@pytest.mark.parametrize(("depth", "bits"), [(96, 4), (32, 8), (72, 8)])
def test_int4_rounds_each_group_and_else_keeps_eight_bits(vendor, depth, bits):
    steps = 2.0 ** -(torch.arange(1100)[:, None] % 3 + torch.arange(depth) // 32 + 3)
    x, weight = bf16(3, depth), (in_four_bits(randn(1100, depth) * 3) * steps).bfloat16()
    result, truth = atb.graph(lambda x: atb.linear(x, weight), quantize="int4")(x), x.double() @ weight.double().T
    assert bool(vendor.called["npu_convert_weight_to_int4pack"]) == (bits == 4)
    assert torch.equal(result, truth.bfloat16()) if bits == 4 else (result - truth).norm() < 0.02 * truth.norm()


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_experts_are_sorted_once_and_a_bad_one_gives_zeros(quantize):
    gate_up, down, bias = bf16(4, 48, 32) / 6, bf16(4, 32, 24) / 5, bf16(4, 32)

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


def test_a_capture_that_could_not_follow_the_lengths_is_refused(vendor):
    inputs = bf16(1, 4, 64), *caches([30])
    atb.paged_attention(*inputs)
    with refused("only `plan.bind` can capture it"), vendor.npu.graph(vendor.npu.NPUGraph()):
        atb.paged_attention(*inputs)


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
    for prompt, result in zip(given, results, strict=True):
        truths = logits_of(model.float(), prompt + result.token_ids)[len(prompt) - 1 : -1].log_softmax(1)
        misses = [
            abs(value - truth[token])
            for found, truth in zip(result.logprobs, truths, strict=True)
            for token, value in found.items()
        ]
        assert sum(misses) / len(misses) < 0.1
    assert sum(graph.replays + 1 for graph in vendor.graphs) == 5
    steps = [launch.kernel for launch in llm._stepper.plan().launches]
    assert steps.count("torch: lengths to the host") == steps.count("torch: cache places") == 1
    assert steps.count("npu: paged attention") == steps.count("npu: rope") == 2
