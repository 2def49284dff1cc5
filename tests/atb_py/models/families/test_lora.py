import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import atb_py as atb
from atb_py.graphs.running import cache

from adapters import save_adapter

IDS = list(range(3, 250, 6))
KINDS = [
    {},
    {"targets": ("q_proj", "v_proj"), "r": 3, "use_rslora": True},
    {"targets": ("1.mlp.up_proj", "k_proj"), "rank_pattern": {"k_proj": 37}, "alpha_pattern": {"up_proj": 20}},
]


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return [save_adapter(tmp_path_factory.mktemp("lora"), tiny[1], seed=i, **kind) for i, kind in enumerate(KINDS)]


@pytest.fixture(scope="module")
def llm(tiny):
    return atb.LLM(tiny[0])


def logits_of(model):
    return model(torch.tensor([IDS])).logits[0]


def assert_logits(ours, model):
    torch.testing.assert_close(ours, logits_of(model), rtol=0, atol=3e-4)


def test_an_adapter_gives_the_logits_of_the_merged_model(tiny, llm, adapters):
    for folder, merged in [*adapters, (None, tiny[1])]:
        assert_logits(llm.logits(IDS, lora=folder), merged)


@pytest.mark.parametrize("weights", [{}, {"dtype": "bfloat16", "quantize": "int8"}], ids=str)
def test_company_changes_no_bit(tiny, adapters, weights):
    """The prompts are the same, so blocks of KV memory must not be shared between adapters either."""
    names, options = [None, *(folder for folder, _ in adapters)], {"max_new_tokens": 8, "logprobs": 3, "seed": 1}
    llm = atb.LLM(tiny[0], enable_prefix_caching=False, **weights)
    alone = [llm.generate([IDS], lora=name, **options)[0] for name in reversed(names)][::-1]
    assert len({tuple(result.token_ids) for result in alone}) == 4
    assert atb.LLM(tiny[0], speculate="lookup", **weights).generate([IDS] * 4, lora=names, **options) == alone


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_over_16_bits_it_adds_little_error(tiny, adapters, dtype):
    """Odd ranks and widths leave their panels part full."""
    llm = atb.LLM(tiny[0], dtype=dtype, precision="exact")
    plain = (llm.logits(IDS) - logits_of(tiny[1])).norm()
    for folder, merged in adapters[1:]:
        assert (llm.logits(IDS, lora=folder) - logits_of(merged)).norm() < 3 * plain


def test_more_adapters_of_one_layout_need_no_new_program(tiny, tmp_path, monkeypatch):
    folders, llm = [save_adapter(tmp_path / str(i), tiny[1], seed=i)[0] for i in range(3)], atb.LLM(tiny[0])
    llm.generate([IDS], lora=folders[0], max_new_tokens=2)
    monkeypatch.setattr(cache, "compile_program", lambda *_: pytest.fail("it compiled again"))
    assert len(llm.generate([IDS] * 3, lora=folders, max_new_tokens=2)) == 3


def test_over_int8_it_adds_little_error(tiny, adapters):
    (folder, merged), llm = adapters[0], atb.LLM(tiny[0], quantize="int8")
    plain, adapted = llm.logits(IDS) - logits_of(tiny[1]), llm.logits(IDS, lora=folder) - logits_of(merged)
    assert adapted.norm() < 2 * plain.norm() < 0.2 * (logits_of(merged) - logits_of(tiny[1])).norm()


def test_more_adapters_than_are_kept(tiny, llm, tmp_path):
    made = [save_adapter(tmp_path / str(i), tiny[1], seed=i) for i in range(10)]
    results = llm.generate([IDS] * 10, lora=[folder for folder, _ in made], max_new_tokens=1, logprobs=0)
    for result, (_, merged) in zip(results, made, strict=True):
        best = logits_of(merged)[-1].log_softmax(0).max(0)
        assert result.logprobs == [{best.indices.item(): pytest.approx(best.values.item(), abs=1e-4)}]


def test_an_adapter_that_is_saved_again_is_read_again(tiny, llm, tmp_path):
    for seed in (1, 2):
        folder, merged = save_adapter(tmp_path, tiny[1], seed=seed)
        expected = merged.generate(torch.tensor([IDS]), max_new_tokens=5, do_sample=False)[0, len(IDS) :]
        assert llm.generate([IDS], lora=folder, max_new_tokens=5)[0].token_ids == expected.tolist()


@pytest.mark.parametrize(
    ("config", "kept"),
    [
        ({"target_modules": ["v_proj", "_proj"]}, ("v_proj",)),
        ({"target_modules": r".*\.1\..*v_proj"}, ("1.self_attn.v_proj",)),
        ({"target_modules": "all-linear", "exclude_modules": ["q_proj"]}, ("v_proj",)),
        ({"layers_to_transform": 0}, ("0.self_attn.q_proj", "0.self_attn.v_proj")),
        ({"layers_to_transform": [1], "exclude_modules": ".*v_proj"}, ("1.self_attn.q_proj",)),
    ],
    ids=str,
)
def test_only_the_modules_that_the_config_selects_count(tiny, llm, tmp_path, config, kept):
    folder, merged = save_adapter(tmp_path, tiny[1], targets=("q_proj", "v_proj"), **config)
    for name, module in merged.named_modules():
        if name.endswith("_proj") and not name.endswith(kept):
            module.weight.copy_(tiny[1].get_submodule(name).weight)
    assert_logits(llm.logits(IDS, lora=folder), merged)


def test_an_adapter_beside_a_checkpoint_is_applied(tiny, folder):
    _, merged = save_adapter(folder, tiny[1])
    assert_logits(atb.LLM(folder).logits(IDS), merged)
    with pytest.raises(atb.AtbError, match="has a LoRA adapter"):
        atb.Decoder.load(folder)


def test_an_adapter_alone_brings_its_base_model(tiny, tmp_path):
    folder, merged = save_adapter(tmp_path, tiny[1], base_model_name_or_path=str(tiny[0]))
    llm = atb.LLM(folder)
    assert_logits(llm.logits(IDS), merged)
    assert llm.tokenizer.eos_token == "</s>"


A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"init_lora_weights": "pissa"}, {}, "init_lora_weights"),
        ({"peft_type": "IA3"}, {}, "peft_type"),
        ({"target_modules": ["query"]}, {}, "at least one projection that adapter_config.json selects"),
        ({"r": 5}, {}, r"expected shape \[5, "),
        ({"rank_pattern": {"(": 2}}, {}, "rank_pattern"),
        ({"lora_alpha": 1e300}, {}, "finite in torch.float32"),
        ({}, {A.replace(".model.", ".model.model.", 1): torch.ones(4, 72)}, "one tensor twice"),
        ({}, {A: None}, "no tensor for .*q_proj.lora_A"),
        ({}, {A: torch.full((4, 72), torch.nan)}, "finite"),
        ({}, {A.replace(".0.", ".2."): torch.ones(4, 72)}, "layers.2.*does not have"),
        ({}, {"base_model.model.lm_head.weight": torch.ones(260, 72)}, "lm_head.weight, but only"),
    ],
)
def test_an_adapter_is_refused_by_name(tiny, llm, tmp_path, config, tensors, message):
    save_adapter(tmp_path, tiny[1])
    settings, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | config))
    save_file({name: x.clone() for name, x in (load_file(weights) | tensors).items() if x is not None}, weights)
    with pytest.raises(atb.AtbError, match=message):
        llm.generate("a", lora=tmp_path)
