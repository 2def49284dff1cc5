"""Small random checkpoints, written by transformers."""

import itertools
import json
import shutil

import pytest
import torch

SIZES = {
    "vocab_size": 260,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
}
TEMPLATE = """{% for message in messages %}
{% if message.role not in ("system", "user", "assistant") %}{{ raise_exception("no such role") }}{% endif %}
{{ bos_token + message.role }}: {{ message.content + eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"""


@pytest.fixture(scope="session")
def save_model(tmp_path_factory):
    """Gives the folder, whose path has spaces in it, and transformers' model."""
    from transformers import AutoConfig, AutoModelForCausalLM

    def save(family, *, shard_size="1GB", **options):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | options)).eval()
        model.requires_grad_(False)
        # transformers starts biases at 0, norms at 1 and attention nearly flat, all of which would hide mistakes.
        for name, weight in model.named_parameters():
            weight.normal_(1 if "norm" in name else 0, 0.15)
        folder = tmp_path_factory.mktemp(family) / "my models" / "tiny (1)"
        model.save_pretrained(folder, max_shard_size=shard_size)
        return folder, model

    return save


@pytest.fixture(scope="session")
def tiny(save_model):
    """A sharded llama, with a chat template and a token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    folder, model = save_model("llama", shard_size="200KB")
    tokenizer = Tokenizer(models.BPE(dict(zip(sorted(pre_tokenizers.ByteLevel.alphabet()), itertools.count())), []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **special).save_pretrained(folder)
    return folder, model


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy of that model, to change."""
    return shutil.copytree(tiny[0], tmp_path / "my model")


@pytest.fixture
def edit_json(folder):
    def edit(name="config.json", *, without=(), **changes):
        content = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps({k: v for k, v in content.items() if k not in without} | changes))

    return edit
