"""An accelerated model against its stock twin."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import atb_py as atb
from atb_py.integrations.transformers import forward

from tiny_models import random_model, small_config

# A call that falls back would pass any comparison with the stock model.
pytestmark = pytest.mark.filterwarnings("error:atb-py")

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {"head_dim": 24},
}
TRACED = {
    "gpt2": {},
    "mixtral": {},
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
    "deepseek_v3": {"num_hidden_layers": 2},
    "qwen3_5_text": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
}
IDS = torch.tensor([[5, 9, 7, 5, 9, 7, 5, 9], [0, 0, 0, 11, 3, 8, 40, 2]])
PADDED = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}
ALONE = {"input_ids": IDS[:1]}


def make(family="llama"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=2, **sizes, **tokens, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return model


def twins(family="llama"):
    return atb.accelerate(make(family)), make(family)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return twins(request.param)


@pytest.fixture(scope="module")
def llama():
    return twins()


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def assert_same(pair, function):
    results = []
    for model in pair:
        torch.manual_seed(1)
        results.append(function(model))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def logits(model):
    return model(IDS[:1]).logits


@pytest.mark.parametrize(
    "options",
    [
        ALONE,
        PADDED,
        PADDED | {"do_sample": True, "top_k": 8, "num_return_sequences": 2},
        PADDED | {"num_beams": 3},
        ALONE | {"prompt_lookup_num_tokens": 3},
        ALONE | {"use_cache": False},
    ],
    ids=["greedy", "padded", "sampling", "beams", "lookup", "no cache"],
)
def test_generate(family, options):
    assert_same(family, lambda model: model.generate(**options, max_new_tokens=10))


@pytest.mark.parametrize("name", TRACED)
def test_any_decoder_generates_and_shares_its_cache_with_the_stock_model(name):
    stock = random_model(small_config(name, **TRACED[name], eos_token_id=None))
    pair = atb.accelerate(copy.deepcopy(stock)), stock
    for options in ({}, {"num_beams": 2}):
        assert_same(pair, lambda model, options=options: model.generate(**PADDED, **options, max_new_tokens=6))
    cache = transformers.DynamicCache(config=stock.config)
    outputs = [model(ids, cache=cache) for model, ids in zip(pair[::-1] * 2, IDS[:1].split(2, 1), strict=True)]
    torch.testing.assert_close(torch.cat([x.logits for x in outputs], 1), logits(stock), rtol=1e-4, atol=1e-4)
    assert len({type(output) for output in outputs}) == 1


def test_beams_outgrow_their_pages(llama):
    assert_same(llama, lambda model: model.generate(**PADDED, num_beams=4, max_new_tokens=70))


def test_a_cache_is_reused_across_turns(llama):
    def two_turns(model):
        first = model.generate(**PADDED, max_new_tokens=4, return_dict_in_generate=True)
        ids = torch.cat([first.sequences, IDS], 1)
        mask = torch.cat([PADDED["attention_mask"], torch.ones(2, 4).long(), PADDED["attention_mask"]], 1)
        caches = copy.deepcopy(first.cache), first.cache
        return [model.generate(ids, attention_mask=mask, cache=cache, max_new_tokens=4) for cache in caches]

    assert_same(llama, two_turns)


def test_a_cache_passes_between_stock_and_accelerated(llama):
    cache = transformers.DynamicCache()
    steps = zip([*llama, *llama], IDS[:1].split(2, 1), strict=True)
    ours = torch.cat([model(ids, cache=cache).logits for model, ids in steps], 1)
    torch.testing.assert_close(ours, logits(llama[1]), rtol=1e-4, atol=1e-4)
    assert_same(llama, lambda model: [(x.keys, x.values) for x in model(IDS[:1]).cache.layers])


def test_cache_methods(llama):
    def rearranged(model):
        cache = model(IDS + 1).cache
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 0]))
        cache.crop(-3)
        first = model(IDS[:, :2], cache=cache).logits
        cache.reset()
        return first, model(IDS[:1], cache=cache).logits

    assert_same(llama, rearranged)


def test_scoring(llama):
    assert_same(llama, lambda model: model(IDS[:1], labels=IDS[:1], return_dict=False)[:2])
    real = IDS.flip(1) != 0
    assert_same(llama, lambda model: model(IDS.flip(1), real).logits[real])


@pytest.mark.parametrize(
    ("reason", "call"),
    [
        ("output_hidden_states", lambda model: model(IDS, output_hidden_states=True).hidden_states),
        ("custom attention_mask", lambda model: model(IDS, torch.ones(2, 1, 8, 8, dtype=torch.bool)).logits),
        ("inputs_embeds", lambda model: model(inputs_embeds=torch.randn(1, 3, 32)).logits),
        ("packed", lambda model: model(IDS, position_ids=torch.arange(8)[None] % 4, use_cache=False).logits),
        ("padded batch", lambda model: model(**PADDED, labels=IDS).loss),
        ("StaticCache", lambda model: model(IDS, cache=transformers.StaticCache(model.config, 16)).logits),
        ("gradients", torch.enable_grad()(lambda m: torch.autograd.grad(logits(m).sum(), m.lm_head.weight))),
    ],
)
def test_the_rest_goes_to_the_stock_forward_with_one_warning(llama, reason, call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same(llama, call)
        assert_same(llama, call)
    assert [reason in str(warning.message) for warning in caught if "atb-py" in str(warning.message)] == [True]
    assert_same(llama, logits)


def test_changes_to_the_model_are_noticed():
    pair = twins()
    for change in (
        lambda model: None,
        lambda model: model.model.layers[1].mlp.up_proj.weight.mul_(2),
        lambda model: setattr(model.lm_head, "weight", torch.nn.Parameter(torch.randn(64, 32))),
        lambda model: setattr(model.config, "num_hidden_layers", 1),
    ):
        assert_same(pair, lambda model, change=change: (change(model), logits(model))[1])
    for model in pair:
        model.model.norm.weight.data.add_(1)
    atb.accelerate(pair[0])
    assert_same(pair, logits)
    for model in pair:
        model.model.norm.register_forward_hook(lambda _module, _inputs, output: output * 2)
    with pytest.warns(UserWarning, match="model.norm: expected a module without hooks"):
        assert_same(pair, logits)


def test_broad_edits_that_torch_does_not_count_are_noticed():
    pair, update = twins(), torch.randn(16, 2) @ torch.randn(2, 32)
    for change in (
        lambda model: None,
        lambda model: model.model.layers[0].self_attn.v_proj.weight.data.add_(update),  # as PEFT merges a LoRA
        lambda model: model.model.layers[1].bfloat16().float(),
    ):
        assert_same(pair, lambda model, change=change: (change(model), logits(model))[1])


def test_an_unchanged_model_is_packed_once():
    model = atb.accelerate(make())
    with mock.patch.object(forward, "Engine", wraps=forward.Engine) as engines:
        for _ in range(2):
            model.eval().generate(**PADDED, max_new_tokens=2)
            model(IDS[:1], labels=IDS[:1])
    assert not engines.called


def test_only_the_instance_changes_and_can_be_restored(llama, tmp_path):
    model, stock = copy.deepcopy(llama[0]), llama[1]
    assert "forward" not in vars(stock)
    assert_same((model, stock), logits)
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(saved, {name: stock.state_dict()[name] for name in saved}, rtol=0, atol=0)
    model.lm_head.weight.zero_()
    assert not logits(model).any()
    assert_same(llama, logits)
    assert "forward" not in vars(atb.restore(model))


def test_bf16_keeps_its_dtype():
    model = make().bfloat16()
    truth = logits(copy.deepcopy(model).float())
    ours = logits(atb.accelerate(model))
    assert ours.dtype == torch.bfloat16
    torch.testing.assert_close(ours.float(), truth, rtol=2**-5, atol=2**-5)


def test_what_cannot_be_accelerated_is_refused(llama):
    with pytest.raises(atb.AtbError, match="transformers or diffusers"):
        atb.accelerate(torch.nn.Linear(2, 2))
    model = make()
    model.forward = lambda ids: ids
    with pytest.raises(atb.AtbError, match="one that was replaced"):
        atb.accelerate(model)
    with pytest.raises(atb.AtbError, match="64"):
        llama[0](torch.tensor([[64]]))


def test_a_decoder_that_is_not_as_we_define_it_becomes_a_graph_of_its_own_forward():
    pair = make(), make()
    for model in pair:
        model.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    atb.accelerate(pair[0])
    assert_same(pair, logits)
    assert_same((atb.accelerate(make().model), make().model), lambda model: model(**PADDED).last_hidden_state)


def test_a_real_model_in_a_pipeline_with_a_streamer(capsys):
    pipe = transformers.pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)

    def answer():
        streamer = transformers.TextStreamer(pipe.tokenizer, skip_prompt=True)
        result = pipe("The capital of France is", max_new_tokens=6, do_sample=False, streamer=streamer)
        return result, capsys.readouterr().out

    stock = answer()
    atb.accelerate(pipe.model)
    assert answer() == stock
    assert "Paris" in stock[1]


def test_stop_strings_are_served(tiny):
    folder, stock = tiny
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.decode(stock.generate(IDS[:1], max_new_tokens=29)[0, 8:])
    options = {"max_new_tokens": 30, "stop_strings": next(filter(str.isascii, text)), "tokenizer": tokenizer}
    ours = atb.accelerate(copy.deepcopy(stock)).generate(IDS[:1], **options)
    assert torch.equal(ours, stock.generate(IDS[:1], **options))
    assert ours.shape[1] < 38
