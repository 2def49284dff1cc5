"""A small model from end to end, through the real backend and tiling, against transformers."""

import pytest
import torch
import transformers

import atb_py as atb
from atb_py.kernels.accelerator.launching import KernelLaunch

from helpers import randn
from simulated import ON_ASCEND

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
PROMPTS = [[5, 9, 2, 77, 31], [8], [40, 41, 42]]


def saved(folder, family, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **SIZES, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.15, **options
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.add_(torch.randn_like(parameter) * 0.2 * ("bias" in name or "norm" in name))
        parameter.copy_(parameter.bfloat16())
    model.save_pretrained(folder)
    return model


def load(folder, **options):
    return atb.LLM(folder, kv_cache_bytes=1 << 18, **options)


def launches(llm):
    return [launch.kernel for launch in llm.decoder.step.setup([llm._example_batch(3), llm._pool.memory]).launches]


def test_greedy_tokens_are_those_of_transformers(tmp_path, vendor):
    model = saved(tmp_path, "qwen3")
    results = load(tmp_path).generate(PROMPTS, max_new_tokens=4, ignore_eos=True)
    for prompt, result in zip(PROMPTS, results, strict=True):
        logits = model(torch.tensor([prompt + result.token_ids])).logits[0]
        assert logits[len(prompt) - 1 : -1].argmax(-1).tolist() == result.token_ids
    # The three sequences were padded to four: one step launched and was captured, and two replayed.
    assert [graph.replays for graph in vendor.graphs] == [2]


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-5), ({"dtype": "bfloat16"}, 0.03), ({"dtype": "bfloat16", "quantize": "int8"}, 0.06)],
)
def test_logits_are_those_of_transformers(tmp_path, options, tolerance):
    truth = saved(tmp_path, "qwen2").double()(torch.tensor(PROMPTS[:1])).logits[0]
    assert (load(tmp_path, **options).logits(PROMPTS[0]) - truth).norm() < tolerance * truth.norm()


@pytest.mark.skipif(ON_ASCEND, reason="its 4 bits need torch_npu")
def test_in_4_bits_a_tied_embedding_is_held_once_and_in_8(tmp_path):
    model = saved(tmp_path, "llama", tie_word_embeddings=True)
    llm, table = load(tmp_path, dtype="bfloat16", quantize="int4"), model.lm_head.weight
    sizes = [tensor.nbytes for tensor in llm._stepper.plan()._schedule.constants]
    assert (sizes.count(table.numel() * 17 // 16), sizes.count(2 * table.numel())) == (1, 0)
    assert "coded_rows" in launches(llm)
    hidden = randn(2, 64).bfloat16()
    truth = model.lm_head(model.model.norm(hidden.float()))
    assert (llm.decoder.head(hidden) - truth).norm() < 0.015 * truth.norm()


def test_a_layer_is_four_products_and_five_kernels(tmp_path):
    saved(tmp_path, "qwen2")
    kernels = launches(load(tmp_path, dtype="bfloat16"))
    product = "torch: matmul"
    layer = ["norm", product, "rope", "attention", product, "norm", product, "swiglu", product]
    assert " ".join(layer) in " ".join(kernels)
    assert {kernel for kernel in kernels if kernel.startswith("torch")} == {product}


def test_a_new_token_count_compiles_nothing(tmp_path, monkeypatch):
    """Triton compiles for each function, its constants, and its pointers' dtypes and alignments."""
    variants = set()

    def note(launch, frame):
        variants.add(launch._key([frame.pointers[operand.number] for operand in launch._operands.values()]))

    saved(tmp_path, "llama")
    llm = load(tmp_path, dtype="bfloat16")
    monkeypatch.setattr(KernelLaunch, "__call__", note)
    for tokens in (7, 1):  # decode has an attention tile of its own
        llm.decoder.step(llm._example_batch(tokens), llm._pool.memory)
    first = set(variants)
    for tokens in (2, 16, 17, 300, 512):
        llm.decoder.step(llm._example_batch(tokens), llm._pool.memory)
    assert first
    assert variants == first
