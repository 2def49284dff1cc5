"""A model split over real processes, against transformers and against one rank."""

import json
import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import atb_py as atb
from atb_py.models.generation.batching import Run
from atb_py.models.generation.stepping import DeviceStepper
from atb_py.ops.sampling.choose import Draw

from adapters import save_adapter
from gguf_files import save_gguf
from helpers import refused
from pages import ROOT, blocks
from quantized_folders import compressed, random_words, save_quantized, shuffled

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = [0, 300, 150, 151, *range(5, 290, 9)]  # the ends of each rank's share of the vocabulary
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": [0]},
    "mixtral": {"num_local_experts": 4},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """For each family, a folder and the model."""
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 301, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 128}
    saved = {}
    for family, options in FAMILIES.items():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | options)).requires_grad_(False)
        for name, weight in model.named_parameters():
            weight.normal_(1 if "norm" in name else 0, 0.15)
        model.save_pretrained(folder := tmp_path_factory.mktemp(family))
        saved[family] = folder, model
    return saved


@pytest.mark.parametrize(("family", "size"), [("llama", 2), ("llama", 4), ("qwen2", 2), ("qwen3_moe", 2)])
def test_ranks_match_transformers_and_one_rank(on_ranks, models, family, size):
    folder, model = models[family]
    prompts = [PROMPT, PROMPT[:3]]

    def work(rank):
        llm = atb.LLM(folder, tensor_parallel=size)
        assert llm.decoder.kv_spec.kv_heads == 1
        return llm.logits(PROMPT), llm.generate(prompts, max_new_tokens=8)

    alone = atb.LLM(folder).generate(prompts, max_new_tokens=8)
    for logits, results in on_ranks(size, work):
        assert_close(logits, model(torch.tensor([PROMPT])).logits[0], atol=1e-4, rtol=1e-4)
        assert results == alone


@pytest.mark.parametrize(
    ("family", "scheme", "size", "widens"),
    [
        ("llama", "Q5_1", 2, False),
        ("qwen2", "Q4_0", 4, True),  # a rank has 16 of a block's 32 columns
        ("mixtral", "Q8_0", 2, False),
        ("qwen3_moe", random_words("awq", 4, 32), 2, False),
        ("qwen2", compressed("int-quantized", strategy="channel"), 2, False),
        ("qwen2", random_words("gptq", 4, 32, shuffled), 2, True),
    ],
)
def test_ranks_cut_quantized_weights_between_their_groups(on_ranks, models, tmp_path, family, scheme, size, widens):
    folder, model = models[family]
    if isinstance(scheme, str):
        path, model = tmp_path / "model.gguf", save_gguf(tmp_path / "model.gguf", model, scheme)
    else:
        path, model = tmp_path, save_quantized(folder, tmp_path, *scheme)

    def work(rank):
        with warnings.catch_warnings(record=True, action="always") as caught:
            logits = atb.LLM(path, tensor_parallel=size, dtype="float32", precision="exact").logits(PROMPT)
        return logits, any("tensor parallelism cuts through" in str(warning.message) for warning in caught)

    for logits, warned in on_ranks(size, work):
        assert_close(logits, model(torch.tensor([PROMPT])).logits[0], atol=2e-4, rtol=2e-4)
        assert warned == widens


def test_ranks_split_an_adapter_and_agree_on_reuse_and_drafts(on_ranks, models, tmp_path):
    folder, model = models["llama"]
    adapter, merged = save_adapter(tmp_path / "adapter", model)
    options = {"lora": [adapter, None, adapter], "max_new_tokens": 12, "repetition_penalty": 0.5}

    def work(rank):
        llm = atb.LLM(folder, tensor_parallel=2, speculate="lookup")
        return llm.logits(PROMPT, lora=adapter), llm.generate([PROMPT] * 3, **options)

    alone = atb.LLM(folder).generate([PROMPT] * 3, **options)
    for logits, results in on_ranks(2, work):
        assert_close(logits, merged(torch.tensor([PROMPT])).logits[0], atol=1e-4, rtol=1e-4)
        assert results == alone


def test_a_decoder_splits_stacked_experts_over_a_given_group_and_holds_only_its_slice(on_ranks, models):
    _, model = models["qwen3_moe"]
    count = len(PROMPT)
    columns = PROMPT, range(count), [0, count], [count], [[0]], range(count)
    batch = atb.Batch(*map(torch.tensor, columns))

    def work(rank):
        decoder = atb.Decoder(model.config.to_dict(), model.state_dict(), tensor_parallel=dist.new_group())
        kv = torch.zeros(2, 2, 1, count, decoder.kv_spec.kv_heads, decoder.kv_spec.head_dim)
        kv = [layer.unbind() for layer in kv]
        with refused("expected.*301"):
            decoder.step(batch._replace(token_ids=batch.token_ids + 1), kv)
        held = sum(constant.nbytes for constant in decoder.step.setup([batch, kv])._schedule.constants)
        return decoder.step(batch, kv), held

    for logits, held in on_ranks(2, work):
        assert_close(logits, model(torch.tensor([PROMPT])).logits[:, -1], atol=1e-4, rtol=1e-4)
        assert 0.5 < held / sum(weight.nbytes for weight in model.parameters()) < 0.55


def test_an_accelerators_ranks_compare_their_tokens_within_a_decode_step(on_ranks, models):
    """Its stepper serves the CPU too. Only the first step of a size compares them beforehand."""
    folder, model = models["llama"]

    def work(rank):
        llm = atb.LLM(folder, tensor_parallel=2)
        stepper = DeviceStepper(llm.decoder, llm._pool)

        def step(*tokens):
            return stepper([Run.example(llm._pool.layout, [token])._replace(draw=Draw()) for token in tokens])

        with refused("the ranks were given different tokens"):
            step(*[5] * (1 + rank))
        first = step(5)
        with refused("the ranks were given different tokens"):
            step(5 + rank)
        return [*first, *step(7)]

    assert on_ranks(2, work) == [model(torch.tensor([[5], [7]])).logits[:, 0].argmax(1).tolist()] * 2


def test_ranks_stay_in_step(on_ranks, models):
    """Without a seed, and with KV memories that would admit different numbers of prompts."""

    def work(rank):
        llm = atb.LLM(models["llama"][0], tensor_parallel=2, kv_cache_bytes=8192 << rank, quantize="int8")
        with refused("the ranks were given different tokens"):
            llm.generate([[1, 2, rank]])
        with refused("the ranks were given different tokens"):
            llm.logits([1] * (rank + 1))
        return [llm.generate([[1, 2], [1, 2]], temperature=1, max_new_tokens=8, ignore_eos=True) for _ in range(2)]

    first, second = on_ranks(2, work)
    assert first == second
    assert len({tuple(result.token_ids) for results in first for result in results}) == 4


def test_a_rank_that_dies_gives_the_others_an_error(on_ranks, models):
    def work(rank):
        llm = atb.LLM(models["llama"][0], tensor_parallel=4)
        llm.logits(PROMPT)
        dist.barrier()
        if rank == 2:
            os._exit(1)
        with refused("a peer may have died"):
            llm.generate([PROMPT])
        return "refused"

    assert on_ranks(4, work) == ["refused", "refused", None, "refused"]


def test_a_split_that_does_not_divide_is_refused_with_those_that_do():
    with refused("tensor_parallel: expected one of 1, 3, to split 9 heads, 3 KV heads and 1536 MLP columns, got 2"):
        atb.LLM(SMOLLM, tensor_parallel=2)
    with refused("needs 3 processes, as `torchrun --nproc-per-node 3` starts, got 1"):
        atb.LLM(SMOLLM, tensor_parallel=3)


# torchrun's store would listen on every interface, so it is handed one that listens on loopback.
TORCHRUN = """
import socket, sys, torch.distributed.run
listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
store = torch.distributed.TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
torch.distributed.run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
"""
RANK = f"""
import json, os, pathlib, atb_py as atb
llm = atb.LLM({SMOLLM!r}, dtype="float32", tensor_parallel=3)
[result] = llm.generate("The capital of France is", max_new_tokens=8)
pathlib.Path(os.environ["RANK"] + ".json").write_text(json.dumps(result.token_ids))
"""


def torchrun(folder, script):
    (folder / "rank.py").write_text(script)
    command = [sys.executable, "-c", TORCHRUN, "--nproc-per-node=3", "rank.py"]
    subprocess.run(command, cwd=folder, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=900)


def test_three_ranks_under_torchrun_match_one_on_a_trained_model(tmp_path):
    [alone] = atb.LLM(SMOLLM, dtype="float32").generate("The capital of France is", max_new_tokens=8)
    torchrun(tmp_path, RANK)
    assert [json.loads(path.read_text()) for path in tmp_path.glob("*.json")] == [alone.token_ids] * 3


@pytest.mark.parametrize("name", ["split.py", "collective.py"])
def test_the_manuals_scripts(tmp_path, name):
    [script] = blocks(ROOT / "docs/serving.md", name)
    torchrun(tmp_path, script)
