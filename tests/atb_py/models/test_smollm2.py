"""A real model, against transformers in fp32. `pytest -s` prints the figures."""

from copy import deepcopy
from pydoc_data.topics import topics

import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer

import atb_py as atb

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATION = [
    {"role": "system", "content": "Answer briefly."},
    {"role": "user", "content": "Où est Zürich? 🙂"},
    {"role": "assistant", "content": "In Switzerland."},
    {"role": "user", "content": "What is the capital of France?"},
]


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(NAME)


@pytest.fixture(scope="module")
def llm():
    return atb.LLM(NAME)


@pytest.fixture(scope="module")
def ids(tokenizer):
    """2,000 tokens of the language reference that comes with Python."""
    prose = " ".join((topics["objects"] + topics["execmodel"]).split())
    tokens = torch.tensor(tokenizer.encode(prose)[:2000])
    assert len(tokens) == 2000
    return tokens


@pytest.fixture(scope="module")
def logits(llm, ids):
    return llm.logits(ids)


@pytest.fixture(scope="module")
def truth(reference, ids):
    return reference(ids[None]).logits[0]


def test_64_greedy_tokens_in_float32(reference, tokenizer):
    prompt = tokenizer("Once upon a time", return_tensors="pt")
    expected = reference.generate(**prompt, max_new_tokens=64, do_sample=False)[0, prompt.input_ids.shape[1] :]
    [result] = atb.LLM(NAME, dtype="float32").generate(["Once upon a time"], max_new_tokens=64)
    assert len(expected) == 64
    assert result.token_ids == expected.tolist()
    assert result.text == tokenizer.decode(expected)


def divergence(logits, truth):
    """The mean KL divergence."""
    pairs = zip(logits.split(100), truth.split(100), strict=True)
    total = sum(kl_div(*(x.double().log_softmax(1) for x in pair), reduction="sum", log_target=True) for pair in pairs)
    return total.item() / len(truth)


def test_kl_divergence_in_bfloat16(llm, ids, logits, truth):
    assert llm.decoder.kv_spec.dtype == torch.bfloat16
    fast, exact = divergence(logits, truth), divergence(atb.LLM(NAME, precision="exact").logits(ids), truth)
    print(f"mean KL divergence: {fast:.2e} fast, {exact:.2e} exact")
    assert exact < 1e-4
    assert fast < 3e-4


def as_q8_0(x):
    """llama.cpp's 8 bits, which it uses for weights and activations alike: an fp16 scale for each 32 values."""
    groups = x.unflatten(-1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups / scales).nan_to_num().round() * scales.half()).flatten(-2)


@pytest.fixture(scope="module")
def q8_0_divergence(reference, ids, truth):
    model = deepcopy(reference)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(as_q8_0(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: as_q8_0(*inputs))
    return divergence(model(ids[None]).logits[0], truth)


@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_int8_keeps_the_perplexity_and_is_near_q8_0(precision, ids, truth, q8_0_divergence):
    quantized = atb.LLM(NAME, quantize="int8", precision=precision).logits(ids)
    plain, int8 = (cross_entropy(x[:-1], ids[1:]).exp().item() for x in (truth, quantized))
    ours = divergence(quantized, truth)
    print(f"perplexity: {int8:.3f}, in fp32 {plain:.3f}; mean KL divergence: {ours:.2e}, in Q8_0 {q8_0_divergence:.2e}")
    assert int8 == pytest.approx(plain, rel=0.01)
    assert 3e-4 < ours < 1.5 * q8_0_divergence


def as_q4_0(x):
    groups = x.unflatten(-1, (-1, 32))
    scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    return ((groups / scales).nan_to_num().round().clamp(-8, 7) * scales.half()).flatten(-2)


def test_int4_is_as_near_as_q4_0(reference, ids, truth):
    """The weights differ only in ties, and in that a scale is rounded before the codes are."""
    model = deepcopy(reference)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(as_q4_0(layer.weight))
    quantized = atb.LLM(NAME, quantize="int4").logits(ids)
    ours, q4_0 = divergence(quantized, truth), divergence(model(ids[None]).logits[0], truth)
    perplexity = cross_entropy(quantized[:-1], ids[1:]).exp().item()
    print(f"perplexity: {perplexity:.3f}; mean KL divergence: {ours:.3f}, in Q4_0 {q4_0:.3f}")
    assert ours == pytest.approx(q4_0, rel=0.05)


def test_chat_follows_the_template_and_stops_at_the_end_token(llm, tokenizer):
    prompt = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
    result = llm.chat(CONVERSATION)
    assert llm._prompts.chat_ids(CONVERSATION) == prompt
    assert "Paris" in result.text
    assert result.token_ids[-1] == tokenizer.eos_token_id
    assert "".join(llm.stream(CONVERSATION)) == result.text
