"""Prefix reuse and speculation save work, and change neither a token nor a bit of its logprobs."""

import random

import pytest
import torch

import atb_py as atb

from tiny_models import loaded, random_model, small_config

BLOCK_BYTES = 32 * 2 * 2 * 2 * 12 * 4
OPTIONS = [
    {},
    {"seed": 1, "temperature": 0.3},
    {"seed": 2, "top_p": 0.6, "frequency_penalty": 0.3},
    {"repetition_penalty": 0.5},  # loops, which lookup then foresees
    {"repetition_penalty": 0.5, "seed": 3, "stop": ["e", "%"], "stop_token_ids": [7]},
    {"regex": "(abc|ab d){3,20}", "seed": 4},
]


@pytest.fixture(scope="module")
def plain(tiny):
    return atb.LLM(tiny[0], enable_prefix_caching=False)


@pytest.fixture(scope="module")
def stranger(save_model):
    """A draft model that is nearly always wrong, and whose vocabulary is padded less."""
    return save_model("qwen2", num_hidden_layers=1, vocab_size=258)[0]


def tokens_run(batches):
    count = sum(len(batch.token_ids) for batch in batches)
    batches.clear()
    return count


def ids(seed, count):
    return random.Random(seed).choices(range(260), k=count)


def assert_same_series(llm, plain, series, pick):
    earlier = [ids(0, 100)]
    for options in series:
        starts = [
            pick.choice(earlier)[: pick.choice([1, 31, 32, 33, 64, 65, 97, 150])] for _ in range(pick.randint(1, 5))
        ]
        prompts = [start + ids(pick.random(), pick.choice([0, 0, 1, 40])) for start in starts]
        options = {"max_new_tokens": pick.randint(1, 45), "logprobs": 2, **options}
        results = llm.generate(prompts, **options)
        assert results == plain.generate(prompts, **options)
        earlier += [prompt + result.token_ids for prompt, result in zip(prompts, results, strict=True)]
    assert not any(shelf.holders for shelf in llm._pool.shelves)


@pytest.mark.parametrize("drafts", ["none", "lookup", "itself", "a stranger"])
def test_any_series_of_calls_gives_what_plain_decoding_gives(tiny, plain, stranger, drafts):
    speculate = {"none": None, "lookup": "lookup", "itself": plain, "a stranger": stranger}[drafts]
    llm = atb.LLM(tiny[0], kv_cache_bytes=12 * BLOCK_BYTES, speculate=speculate)
    assert_same_series(llm, plain, OPTIONS * 3, random.Random(drafts))


@pytest.mark.parametrize(
    ("family", "config", "weights"),
    [
        ("llama", {"head_dim": 64}, {"dtype": "bfloat16"}),
        ("mistral", {"sliding_window": 40}, {"dtype": "float16"}),
        ("qwen2", {"sliding_window": 20, "use_sliding_window": True, "max_window_layers": 1}, {}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, {"quantize": "int8"}),
        ("qwen3", {"head_dim": 64}, {"dtype": "bfloat16", "kv_cache_dtype": "int8"}),
    ],
    ids=["bf16", "a window", "a window in some layers", "int8 experts", "an int8 cache"],
)
def test_so_it_does_for_other_models_and_weights(save_model, family, config, weights):
    folder, _ = save_model(family, **config)
    plain = atb.LLM(folder, enable_prefix_caching=False, **weights)
    assert_same_series(atb.LLM(folder, speculate=plain, **weights), plain, OPTIONS[:4] * 2, random.Random(family))


LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 4.0}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_5_text", {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}),
        ("phi3", {"num_hidden_layers": 2, "original_max_position_embeddings": 70, "rope_parameters": LONGROPE}),
        ("llama", {"num_hidden_layers": 2, "max_position_embeddings": 70, "rope_parameters": DYNAMIC}),
    ],
    ids=["states", "longrope", "a dynamic rope"],
)
def test_so_it_does_where_what_was_read_cannot_always_be_kept(tmp_path, tiny, plain, family, config):
    own = loaded(random_model(small_config(family, **config)), tmp_path, enable_prefix_caching=False)
    assert_same_series(atb.LLM(tmp_path, speculate=own), own, OPTIONS[:4] * 2, random.Random(family))
    assert_same_series(atb.LLM(tiny[0], speculate=own), plain, OPTIONS[:2], random.Random(family))


@pytest.mark.parametrize(
    ("family", "config", "blocks"),
    [("mistral", {}, 3), ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, (3 + 22) / 2)],
)
def test_a_windowed_layer_frees_the_blocks_behind_it(save_model, family, config, blocks):
    folder, model = save_model(family, sliding_window=40, **config)
    llm, prompt = atb.LLM(folder, kv_cache_bytes=int(blocks * BLOCK_BYTES), speculate="lookup"), ids(0, 600)
    tokens = prompt + llm.generate([prompt], max_new_tokens=100, ignore_eos=True)[0].token_ids
    truth = model(torch.tensor([tokens])).logits[0]
    assert truth[599:-1].argmax(1).tolist() == tokens[600:]
    torch.testing.assert_close(llm.logits(tokens), truth, rtol=0, atol=3e-4)


def test_a_new_turn_reads_only_what_is_new(tiny, steps):
    llm = atb.LLM(tiny[0])
    answer = llm.generate([ids(0, 600)], max_new_tokens=41, ignore_eos=True)[0].token_ids
    seen = steps(llm)
    llm.generate([ids(0, 600) + answer + ids(1, 9)], max_new_tokens=1)
    assert tokens_run(seen) == 10


def test_a_batch_reads_a_common_beginning_once(tiny, steps):
    """Without sharing, the memory would hold only one of them at a time."""
    llm = atb.LLM(tiny[0], kv_cache_bytes=28 * BLOCK_BYTES)
    seen = steps(llm)
    llm.generate([ids(0, 640) + ids(i, 5) for i in range(1, 9)], max_new_tokens=4, ignore_eos=True)
    assert max(len(batch.seq_lens) for batch in seen) == 8
    assert tokens_run(seen) == 640 + 8 * (5 + 3)


def test_the_least_recently_used_blocks_go_first(tiny, steps):
    llm = atb.LLM(tiny[0], kv_cache_bytes=5 * BLOCK_BYTES)
    seen, costs = steps(llm), []
    for seed in (1, 2, 1, 3, 1, 2):
        llm.generate([ids(seed, 65)], max_new_tokens=1)
        costs.append(tokens_run(seen))
    assert costs == [65, 65, 1, 65, 1, 65]


def test_good_drafts_save_steps(tiny, plain, steps):
    for speculate, options in (("lookup", {"regex": "(abcdefg){30}"}), (plain, {"ignore_eos": True})):
        llm = atb.LLM(tiny[0], speculate=speculate)
        seen = steps(llm)
        assert len(llm.generate("a", max_new_tokens=200, **options)[0].token_ids) == 200
        assert len(seen) < 40


def test_bad_drafts_grow_rare(tiny, stranger, steps):
    llm = atb.LLM(tiny[0], speculate=stranger)
    seen = steps(llm)
    llm.generate("a", max_new_tokens=300, seed=0, ignore_eos=True)
    assert 300 < tokens_run(seen) < 340


def test_a_draft_model_needs_the_same_vocabulary(tiny, save_model):
    with pytest.raises(atb.AtbError, match="speculate: vocab_size: expected about 260"):
        atb.LLM(tiny[0], speculate=save_model("llama", vocab_size=400)[0])
