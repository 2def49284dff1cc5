"""The real server, through the OpenAI client."""

import contextlib
import json
import math
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import openai
import psutil
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM, AutoTokenizer

import atb_py as atb

import tiny_models
from adapters import save_adapter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Once upon a time, there was a"
CONTEXT, STEP_TOKENS = 256, 48


def call_worker(client, method):
    body = json.dumps({"method": method}).encode()
    request = Request(str(client.base_url.join("/collective_rpc")), body, {"Content-Type": "application/json"})
    return json.load(urlopen(request))["results"][0]


def samples(client, name):
    families = text_string_to_metric_families(urlopen(str(client.base_url.join("/metrics"))).read().decode())
    return [sample for family in families for sample in family.samples if sample.name == f"vllm:{name}"]


def metric(client, name):
    return sum(sample.value for sample in samples(client, name))


def complete(client, prompt=PROMPT, *, max_tokens=12, temperature=0, **options):
    return client.completions.create(
        model="m", prompt=prompt, max_tokens=max_tokens, temperature=temperature, **options
    )


def text(client, *prompt, **options):
    return complete(client, *prompt, **options).choices[0].text


@pytest.fixture(scope="module")
def client(serve):
    """Its KV memory holds little more than one full context."""
    client = serve(
        MODEL,
        *("--dtype", "float32", "--max-model-len", CONTEXT, "--max-num-batched-tokens", STEP_TOKENS),
        *("--max-num-seqs", 16, "--kv-cache-memory-bytes", 16 << 20, "--block-size", 16),
        *("--worker-extension-cls", "counting.Counting"),
    )
    call_worker(client, "start_counting")
    return client


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)


def test_greedy_text_is_transformers_and_comes_from_our_kernels(client, tokenizer, reference):
    ids = tokenizer(PROMPT, return_tensors="pt").input_ids
    wanted = reference.generate(ids, max_new_tokens=24, do_sample=False)[0, ids.numel() :]
    call_worker(client, "take_counts")
    assert text(client, max_tokens=24) == tokenizer.decode(wanted)
    counts = call_worker(client, "take_counts")
    assert counts["tokens"] == [ids.numel()] + [1] * 23
    assert {"attention", "linear"} <= set(counts["kernels"])
    assert not [kernel for kernel in counts["kernels"] if kernel.startswith("torch")]


@pytest.mark.usefixtures("client")
def test_it_listens_on_loopback_alone():
    sockets = [one for process in psutil.Process().children(recursive=True) for one in process.net_connections()]
    assert {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_streaming(client):
    pieces = [chunk.choices[0].text for chunk in complete(client, stream=True)]
    assert len(pieces) > 1
    assert "".join(pieces) == text(client)


def test_seeds(client):
    first, again, other = (text(client, temperature=1, top_p=0.95, seed=seed) for seed in (-7, -7, 2))
    assert first == again != other


def test_n_choices_differ(client):
    first, second = complete(client, temperature=1, seed=0, n=2).choices
    assert first.text != second.text


def test_logprobs_of_the_prompt_and_the_answer(client, tokenizer, reference):
    """The prompt takes two steps."""
    prompt = "The quick brown fox jumps over the lazy dog. " * 6
    [choice] = complete(client, prompt, max_tokens=4, logprobs=2, echo=True).choices
    ids = tokenizer(choice.text, return_tensors="pt").input_ids[0]
    wanted = reference(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]).flatten()
    torch.testing.assert_close(torch.tensor(choice.logprobs.token_logprobs[1:]), wanted, atol=1e-3, rtol=0)


def test_samples_follow_the_models_distribution(client, tokenizer, reference):
    prompt, draws = "The", 128
    logits, ids = reference(tokenizer(prompt, return_tensors="pt").input_ids).logits[0, -1].topk(3)
    choices = complete(client, prompt, max_tokens=1, temperature=0.3, seed=0, n=draws, extra_body={"top_k": 3}).choices
    seen = Counter(choice.text for choice in choices)
    shares = {tokenizer.decode(i): p for i, p in zip(ids, (logits / 0.3).softmax(0).tolist(), strict=True)}
    assert seen.keys() <= shares.keys()
    for token, p in shares.items():
        assert abs(seen[token] - draws * p) <= 3 * math.sqrt(draws * p * (1 - p))


def test_stop_strings(client):
    whole = text(client)
    stop = whole.split()[4]
    [choice] = complete(client, stop=[stop]).choices
    assert (choice.text, choice.finish_reason) == (whole[: whole.index(stop)], "stop")


def test_biases_penalties_and_the_least_length(client, tokenizer):
    (cat, dog), end = tokenizer(" cat dog").input_ids, tokenizer.eos_token_id
    assert text(client, max_tokens=3, extra_body={"allowed_token_ids": [cat]}) == " cat" * 3
    assert text(client, logit_bias={cat: 60, end: 100}, extra_body={"min_tokens": 2}) == " cat" * 2
    once = {"repetition_penalty": 4}
    assert text(client, max_tokens=2, logit_bias={cat: 100, dog: 60}, extra_body=once) == " cat dog"


def test_a_json_schema(client):
    properties = {"city": {"enum": ["Paris", "Rome"]}, "large": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    answer = client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": "Name the capital of France, in JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": schema}},
        temperature=0,
        max_tokens=64,
    )
    parsed = json.loads(answer.choices[0].message.content)
    assert parsed["city"] in ("Paris", "Rome")
    assert isinstance(parsed["large"], bool)


def test_each_of_a_crowd_gets_the_text_that_it_gets_alone(client):
    shared = "The following are notes from a long and rambling lecture about the history of science. " * 2
    prompts = [shared * (i % 2) + f"Chapter {i}. " + "And so it went on. " * i for i in range(16)]

    def ask(i, **extra):
        sampling = {"temperature": 0.8, "seed": i} if i % 4 == 0 else {}
        return text(client, prompts[i], max_tokens=24 + i, **sampling, extra_body={"ignore_eos": True, **extra})

    names = ("num_preemptions_total", "prefix_cache_hits_total")
    before = [metric(client, name) for name in names]
    call_worker(client, "take_counts")
    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(16)))
    assert max(call_worker(client, "take_counts")["tokens"]) == STEP_TOKENS
    for name, count in zip(names, before, strict=True):
        assert metric(client, name) > count, name
    # The salt keeps each from the blocks that the crowd left in the prefix cache.
    assert together == [ask(i, cache_salt=f"alone {i}") for i in range(16)]


def test_it_still_serves_after_bad_clients(client, tokenizer):
    wanted = text(client)
    with pytest.raises(openai.BadRequestError, match=str(CONTEXT)):
        complete(client, "word " * CONTEXT)
    with pytest.raises(openai.BadRequestError, match="vocabulary"):
        complete(client, [10**6])
    assert complete(client, [100] * (CONTEXT - 1), max_tokens=1).usage.total_tokens == CONTEXT
    end = tokenizer.eos_token_id
    with contextlib.suppress(openai.BadRequestError):  # no token at all is allowed
        complete(client, temperature=1, top_p=0.5, extra_body={"allowed_token_ids": [end], "min_tokens": 2})

    generated = metric(client, "generation_tokens_total")
    with complete(client, max_tokens=240, stream=True, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    assert text(client) == wanted
    while metric(client, "num_requests_running"):
        time.sleep(0.1)
    assert metric(client, "generation_tokens_total") - generated < 240


@pytest.fixture(scope="module")
def adapters(reference, tmp_path_factory):
    kinds = {"wide": {}, "narrow": {"targets": ("q_proj", "v_proj"), "r": 2, "seed": 1}}
    return {name: save_adapter(tmp_path_factory.mktemp(name), reference, size=0.1, **kinds[name])[0] for name in kinds}


@pytest.fixture(scope="module")
def equipped(serve, adapters):
    """A server with int8 weights, adapters, speculation and tools."""
    return serve(
        MODEL,
        *("--quantize", "int8", "--max-model-len", CONTEXT, "--block-size", 16),
        *("--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 2})),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--enable-lora", "--max-loras", 2),
        *("--lora-modules", *(f"{name}={folder}" for name, folder in adapters.items())),
        VLLM_CPU_KVCACHE_SPACE="1",
    )


@pytest.fixture(scope="module")
def llm():
    return atb.LLM(MODEL, quantize="int8")


def test_the_variable_for_kv_memory_sizes_the_cache(equipped, llm):
    [cache] = samples(equipped, "cache_config_info")
    assert int(cache.labels["num_gpu_blocks"]) == (1 << 30) // (16 * llm.decoder.kv_spec.bytes_per_token)


def test_adapters_mix_in_a_batch(equipped, llm, adapters):
    def ask(name):
        return equipped.completions.create(model=name, prompt=PROMPT, max_tokens=12, temperature=0).choices[0].text

    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(ask, ["m", *adapters]))
    wanted = llm.generate([PROMPT] * 3, lora=[None, *adapters.values()], max_new_tokens=12)
    assert texts == [result.text for result in wanted]
    assert len(set(texts)) == 3


def test_speculation_gives_the_tokens_and_logprobs_of_plain_decoding(equipped, llm):
    prompts = ["one two three four, " * 3, "a = 1\nb = 2\na = 1\nb = 3\na =", "The cat and the dog. The cat and the"]
    options = {"frequency_penalty": 0.3, "logprobs": 0}
    names = ("spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total")
    before = [metric(equipped, name) for name in names]
    choices = complete(equipped, prompts, max_tokens=32, **options).choices
    for choice, wanted in zip(choices, llm.generate(prompts, max_new_tokens=32, **options), strict=True):
        assert choice.text == wanted.text
        assert choice.logprobs.token_logprobs == pytest.approx([max(x.values()) for x in wanted.logprobs], abs=1e-4)
    accepted, drafted = (metric(equipped, name) - count for name, count in zip(names, before, strict=True))
    assert 0 < accepted < drafted


def test_tool_calls(equipped):
    """The model is too small to choose a tool, so a grammar has it write a call, which drafts must then obey."""
    city = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    tool = {
        "type": "function",
        "function": {"name": "weather", "strict": True, "parameters": city | {"additionalProperties": False}},
    }
    written = '<tool_call>{"name": "weather", "arguments": {"city": "Rome"}}</tool_call>'
    messages = [{"role": "user", "content": 'Like {"name": "time", "arguments": {"city": "Oslo"}}, for Rome.'}]
    for how in ({"tool_choice": tool}, {"extra_body": {"structured_outputs": {"choice": [written]}}}):
        answer = equipped.chat.completions.create(model="m", messages=messages, tools=[tool], temperature=0, **how)
        [call] = answer.choices[0].message.tool_calls
        assert call.function.name == "weather"
        assert json.loads(call.function.arguments) in [{"city": "Paris"}, {"city": "Rome"}]


def test_embeddings(serve, random_model):
    """Of a checkpoint without a head. The longer prompt takes two steps."""
    folder, model = random_model("qwen2")
    model.model.save_pretrained(folder)
    flags = ("--dtype", "float32", "--tokenizer", MODEL, "--kv-cache-memory-bytes", 1 << 20)
    client = serve(folder, *flags, "--max-num-batched-tokens", 32, "--max-num-seqs", 4)
    prompts = [list(range(100, 300, 5)), [7, 8]]
    for found, prompt in zip(client.embeddings.create(model="m", input=prompts).data, prompts, strict=True):
        last = model.model(torch.tensor([prompt])).last_hidden_state[0, -1]
        torch.testing.assert_close(torch.tensor(found.embedding), last / last.norm(), atol=1e-5, rtol=0)


def test_int8_weights(equipped, llm):
    [choice] = complete(equipped, logprobs=0).choices
    assert choice.text == llm.generate(PROMPT, max_new_tokens=12)[0].text
    best = float(llm.logits(PROMPT)[-1].log_softmax(0).max())
    assert choice.logprobs.token_logprobs[0] == pytest.approx(best, abs=1e-4)


def test_tensor_parallel(serve, random_model):
    folder, model = random_model("qwen2")
    flags = ("--dtype", "float32", "--skip-tokenizer-init", "--kv-cache-memory-bytes", 1 << 20)
    client, prompt = serve(folder, "--tensor-parallel-size", 2, *flags), list(range(100, 300, 7))
    [choice] = complete(client, prompt, extra_body={"return_token_ids": True}).choices
    wanted = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
    assert choice.token_ids == wanted[0, len(prompt) :].tolist()


def test_the_text_model_of_a_traced_multimodal_family(serve, tmp_path):
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2}
    model = tiny_models.random_model(tiny_models.small_config("gemma3", text_config=layers))
    model.save_pretrained(tmp_path)
    client = serve(tmp_path, "--tokenizer", MODEL, "--dtype", "float32", "--kv-cache-memory-bytes", 16 << 20)
    for prompt in tiny_models.prompts(37, 1):
        options = {"return_token_ids": True, "ignore_eos": True}
        new = complete(client, prompt, extra_body=options).choices[0].token_ids
        assert new == tiny_models.logits_of(model, prompt + new)[len(prompt) - 1 : -1].argmax(-1).tolist()
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(openai.BadRequestError, match="not a multimodal model"):
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": [image]}])
