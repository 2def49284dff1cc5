import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

import atb_py as atb
from atb_py.graphs.planning.program import Program
from atb_py.kernels.cpu import _native
from atb_py.models import progress

PROMPTS = ["a", "Grüße, 世界", "long " * 120, "b" * 33]
BLOCK_BYTES = 32 * 2 * 2 * 2 * 12 * 4  # tokens, layers, K and V, heads, head size, bytes


@pytest.fixture(scope="module")
def llm(tiny):
    return atb.LLM(tiny[0])


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "seed": 3}], ids=str)
def test_a_result_does_not_depend_on_its_company(tiny, llm, sampling):
    options = {"max_new_tokens": 20, **sampling}
    alone = [llm.generate([prompt], **options)[0] for prompt in PROMPTS]
    assert llm.generate(PROMPTS, **options) == alone
    # With room for the long prompt and little else, the others wait their turn.
    assert atb.LLM(tiny[0], kv_cache_bytes=21 * BLOCK_BYTES).generate(PROMPTS, **options) == alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, **options)[0], PROMPTS)) == alone


def test_seeds_and_copies_of_a_prompt_differ(llm):
    results = [
        result
        for seed in (1, 2, None, None)
        for result in llm.generate(["a"] * 2, max_new_tokens=20, top_k=50, seed=seed)
    ]
    assert len({tuple(result.token_ids) for result in results}) == 8


def test_a_prompt_longer_than_a_step(tiny, llm):
    ids = torch.randint(260, (700,), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(llm.logits(ids), tiny[1](ids[None]).logits[0], rtol=0, atol=3e-4)


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs))
    return calls


def test_a_warm_step_is_one_native_call_and_no_new_plan(tiny, monkeypatch):
    plans = count_calls(monkeypatch, atb.Plan, "__init__")
    llm = atb.LLM(tiny[0])
    llm.generate(["abc"], max_new_tokens=1000, ignore_eos=True)
    assert len(plans) == 5  # at loading, for the prompt, and for three widths of the block table

    plans.clear()
    runs = count_calls(monkeypatch, _native.Executable, "run")
    llm.generate(["xyz"], max_new_tokens=1000, ignore_eos=True)
    assert (len(plans), len(runs)) == (0, 1000)


def test_the_program_made_at_loading_serves_every_batch(tiny, monkeypatch):
    llm = atb.LLM(tiny[0])
    programs = count_calls(monkeypatch, Program, "__init__")
    llm.generate(PROMPTS, max_new_tokens=3)
    assert not programs


def test_a_stream_joins_up_to_the_text(tiny, llm):
    options = {"max_new_tokens": 300, "seed": 0}
    [result], pieces = llm.generate(["a"], **options), list(llm.stream("a", **options))
    assert result.text == AutoTokenizer.from_pretrained(tiny[0]).decode(result.token_ids, skip_special_tokens=True)
    assert "".join(pieces) == result.text
    assert len(pieces) > 50


def test_chat_renders_as_transformers_does(tiny, llm):
    messages = [{"role": "system", "content": "{{ 1 + 1 }} <b>"}, {"role": "user", "content": "Grüße"}]
    ids = AutoTokenizer.from_pretrained(tiny[0]).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert llm._prompts.chat_ids(messages) == ids
    assert llm.chat(messages, max_new_tokens=9) == llm.generate([ids], max_new_tokens=9)[0]
    assert llm.chat("Grüße", max_new_tokens=9) == llm.chat(messages[1:], max_new_tokens=9)


def test_several_conversations_give_a_list(llm):
    conversations = ["a", [{"role": "system", "content": "b"}, {"role": "user", "content": "c"}]]
    assert llm.chat(conversations, max_new_tokens=5) == [llm.chat(one, max_new_tokens=5) for one in conversations]


def test_dropping_it_frees_the_weights_at_once(save_model):
    llm = atb.LLM(save_model("llama", hidden_size=384, intermediate_size=2048)[0])
    llm.generate([[1, 2]], max_new_tokens=2)
    plan = llm.decoder.step.setup([llm._example_batch(1), llm._pool.memory])
    held = [weakref.ref(part) for part in (plan._program, llm._pool.memory)]
    gc.disable()
    try:
        del llm, plan
        assert [part() for part in held] == [None, None]
    finally:
        gc.enable()


def test_a_long_batch_shows_a_bar_on_a_terminal_alone(llm, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    llm.generate(["a", "b"], max_new_tokens=2)
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    llm.generate(["a", "b"], max_new_tokens=2)
    assert "Generating" in capsys.readouterr().err


def test_nothing_to_do(llm):
    assert llm.generate([]) == []
    assert llm.generate(["a"], max_new_tokens=0)[0].token_ids == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate([""]), "at least one token"),
        (lambda llm: llm.generate(None), "prompts: expected"),
        (lambda llm: llm.generate(torch.tensor(3)), "prompts: expected"),
        (lambda llm: llm.generate([torch.tensor(3)]), "a string or a list of token ids, got Tensor"),
        (lambda llm: llm.generate([range(10**12)]), "context of 1024"),
        (lambda llm: llm.generate("some words " * 100_000), "1100000 characters exceeds the model's context"),
        (lambda llm: llm.chat("some words " * 100_000), "characters exceeds the model's context"),
        (lambda llm: llm.generate(" " * 30_000_000), "at most 16777216 characters"),
        (lambda llm: llm.generate("a", stop=[""]), "stop"),
        (lambda llm: llm.generate("a", stop=[3]), "stop"),
        (lambda llm: llm.generate("a", stop_token_ids=[260]), "stop_token_ids: expected token ids"),
        (lambda llm: llm.generate("a", logit_bias={-1: 1}), "logit_bias: expected token ids"),
        (lambda llm: llm.generate("a", logit_bias={1: float("nan")}), "logit_bias"),
        (lambda llm: llm.generate("a", logit_bias=dict.fromkeys(range(260), -float("inf"))), "no token is left"),
        (lambda llm: llm.generate("a", repetition_penalty=0), "repetition_penalty"),
        (lambda llm: llm.generate("a", presence_penalty=3), "presence_penalty"),
        (lambda llm: llm.generate("a", min_p=2), "min_p"),
        (lambda llm: llm.generate("a", logprobs=261), "logprobs"),
        (lambda llm: llm.generate("a", lora=3), "lora: expected"),
        (lambda llm: llm.generate("a", lora=[None, None]), "one for each of the 1 prompts"),
        (lambda llm: llm.stream("a", tools=[{}]), "a list of messages"),
        (lambda llm: llm.chat("a", tools="f"), "tools: expected a list"),
        (lambda llm: llm.chat("a", chat_template_kwargs={"tokenize": False}), "tokenize is not a variable"),
        (lambda llm: llm.generate([1, 2]), "a string or a list of token ids, got int"),
        (lambda llm: llm.generate([b"bytes"]), "a string or a list of token ids, got bytes"),
        (lambda llm: llm.generate([[1.5]]), "a string or a list of token ids"),
        (lambda llm: llm.generate([[260]]), r"token ids in \[0, 260\), got 260"),
        (lambda llm: llm.logits([-1]), "got -1"),
        (lambda llm: llm.generate(["\ud800"]), "not valid Unicode"),
        (lambda llm: llm.generate(["a"], max_tokens=3), "max_tokens: not an option"),
        (lambda llm: llm.generate(["a"], max_new_tokens=-1), "max_new_tokens"),
        (lambda llm: llm.generate(["a"], temperature=-1), "temperature"),
        (lambda llm: llm.stream("a", top_p=0), "top_p"),
        (lambda llm: llm.stream("a", max_new_tokens=1024), "context of 1024 .max_position_embeddings"),
        (lambda llm: llm.chat([]), "messages: expected"),
        (lambda llm: llm.chat({"role": "user", "content": "a"}), "messages: expected a string or a list"),
        (lambda llm: llm.chat([{"role": "user"}]), "a role and a content"),
        (lambda llm: llm.chat([{"role": "user", "content": [{"type": "image_url"}]}]), "text, got .* 'image_url'"),
        (lambda llm: llm.stream([{"role": "user", "content": [{"text": "a"}, {"file": "b"}]}]), "text, got .* 'file'"),
        (lambda llm: llm.chat([{"role": "tool", "content": [{"type": "audio"}]}]), "text, got .* 'audio'"),
        (lambda llm: llm.chat([{"role": "user", "content": "a", "images": ["b.png"]}]), "the field 'images'"),
        (lambda llm: llm.chat([{"role": "user", "content": ["a", torch.ones(3, 8, 8)]}]), "text, got Tensor"),
        (lambda llm: llm.chat([{"role": "cook", "content": "a"}]), "no such role"),
    ],
)
def test_a_bad_call_is_refused_by_name(llm, call, message):
    with pytest.raises(atb.AtbError, match=message):
        call(llm)


@pytest.mark.parametrize(
    "option",
    [
        {"dtype": "int8"},
        {"quantize": "int2"},
        {"device": "tpu"},
        {"kv_cache_bytes": 1},
        {"kv_cache_bytes": 1 << 60},
        {"revision": "main"},
        {"speculate": 3},
        {"enable_prefix_caching": "no"},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(tiny, option):
    with pytest.raises(atb.AtbError, match=next(iter(option))):
        atb.LLM(tiny[0], **option)


def test_too_little_memory_says_how_much_is_needed(tiny):
    with pytest.raises(atb.AtbError, match=f"KV memory of 32 tokens; raise kv_cache_bytes to {2 * BLOCK_BYTES}"):
        atb.LLM(tiny[0], kv_cache_bytes=BLOCK_BYTES).generate(["a"], max_new_tokens=32)


def test_nothing_keeps_the_weights_once_the_llm_is_dropped(tiny):
    llm = atb.LLM(tiny[0])
    llm.generate([[1, 2, 3]], max_new_tokens=2)
    llm.decoder._weight_bytes = 1 << 30  # a model that is worth a collection
    weight = weakref.ref(llm._stepper.plan()._schedule.constants[0])
    gc.disable()
    try:
        del llm
        assert weight() is None
    finally:
        gc.enable()
