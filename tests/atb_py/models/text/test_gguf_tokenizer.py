"""A GGUF file's tokenizer, against the one that the file was converted from."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, GemmaTokenizer, LlamaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from typer.testing import CliRunner

import atb_py as atb
from atb_py.cli import app
from atb_py.models.checkpoints.gguf.vocabulary import Vocabulary
from atb_py.models.text.gguf_tokenizer import build_tokenizer

from gguf_files import save_gguf, vocabulary_of
from helpers import refused
from pages import ROOT

MANUAL = (ROOT / "docs/models.md").read_text()
TEXTS = [
    MANUAL,
    "",
    " a  b   1234567 x\u00b2\u00b3\n\n\tI'LL we've",
    "cafe\u0301 caf\u00e9 世界 🦙",
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u0926\u0941\u0928\u093f\u092f\u093e",
    "a<|im_end|> b<think>c</s> d",
]


def built(metadata):
    return build_tokenizer(Vocabulary.parse(metadata, 1 << 20))


def keys(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def trained(like, **options):
    """The vocabulary and the merges of the manual, as that tokenizer splits it."""
    backend = Tokenizer(models.BPE())
    backend.normalizer, backend.pre_tokenizer = like.normalizer, like.pre_tokenizer
    corpus = [*MANUAL.split(". "), *TEXTS[4:5] * 50]
    backend.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=900, show_progress=False, **options))
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def assert_same_text(ours, theirs):
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)


def test_smollm_splits_digits_as_its_tokenizer_json_does():
    for name in ("tokenizer.json", "tokenizer_config.json"):
        folder = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)).parent
    ours, theirs = built(vocabulary_of(folder, "smollm")), Tokenizer.from_file(f"{folder}/tokenizer.json")
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize(("pre", "kind"), [("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer)])
def test_qwen_composes_and_keeps_added_tokens_that_are_not_special(tmp_path, pre, kind):
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    theirs = kind(*trained(kind().backend_tokenizer, initial_alphabet=alphabet))
    theirs.add_tokens(["<|im_end|>"], special_tokens=True)
    theirs.add_tokens(["<think>"])
    theirs.save_pretrained(tmp_path)
    metadata = {key: value for key, value in vocabulary_of(tmp_path, pre).items() if value is not None}
    assert isinstance(theirs.backend_tokenizer.normalizer, normalizers.NFC)
    assert_same_text(built(metadata), AutoTokenizer.from_pretrained(tmp_path))
    assert Vocabulary.parse(metadata, 1000).end_tokens() == set(theirs.encode("<|im_end|><|endoftext|>"))


def test_llama3_takes_whole_words_and_three_digits_and_begins_with_a_token():
    tokens = ["<b>", "a", "b", "1", "ab", "11", "1111"]
    metadata = keys(model="gpt2", pre="llama-bpe", tokens=tokens, merges=["1 1", "11 11"], bos_token_id=0)
    assert built(metadata).encode("ab1111") == [0, 4, 5, 3, 3]
    assert built(metadata | keys(add_bos_token=False, add_eos_token=True, eos_token_id=0)).encode("ab") == [4, 0]


@pytest.mark.parametrize(("scored", "prefixed"), [(True, True), (False, False)])
def test_sentencepiece(scored, prefixed):
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    like = Tokenizer(models.BPE())
    like.pre_tokenizer = pre_tokenizers.Metaspace()
    vocabulary, merges = trained(like, special_tokens=first)
    theirs = LlamaTokenizer(vocabulary, merges, add_prefix_space=prefixed, add_bos_token=True)
    tokens = sorted(vocabulary, key=vocabulary.get)
    types = [2, 3, 3] + [6] * 256 + [1] * (len(tokens) - len(first))
    scores = [-float(i if scored else 1000) for i in range(len(tokens))]
    ends = {"bos_token_id": 1, "eos_token_id": 2, "add_space_prefix": prefixed}
    assert_same_text(built(keys(model="llama", tokens=tokens, scores=scores, token_type=types, **ends)), theirs)


@pytest.mark.parametrize("model", ["llama", "gemma4"])
def test_gemma_by_its_scores_or_by_its_merges(model):
    first = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    like = Tokenizer(models.BPE())
    like.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    vocabulary, merges = trained(like, special_tokens=first)
    tokens = sorted(vocabulary, key=vocabulary.get)
    scores = [-float(i if model == "llama" else 1000) for i in range(len(tokens))]
    stated = {"merges": [" ".join(merge) for merge in merges]} if model == "gemma4" else {}
    types = [3] * 5 + [6] * 256 + [1] * (len(tokens) - len(first))
    own = {"bos_token_id": 2, "unknown_token_id": 3, "add_space_prefix": False}
    ours = built(keys(model=model, tokens=tokens, scores=scores, token_type=types, **own, **stated))
    assert_same_text(ours, GemmaTokenizer(vocabulary, merges, add_bos_token=True))


def test_phi3_has_one_space_after_a_role_whatever_the_text_has():
    tokens = ["<unk>", "<s>", "<|user|>", "\u2581", "a", "\n", "\u2581a"]
    metadata = keys(model="llama", tokens=tokens, token_type=[2, 3, 3, 1, 1, 1, 1], add_bos_token=False)
    assert built(metadata).encode("<|user|>\na<s> a") == [2, 5, 4, 1, 6]
    assert built(metadata | {"general.architecture": "phi3"}).encode("<|user|>\na<s> a") == [2, 6, 1, 3, 6]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-4o", ["camel", "Case'll", " ", "123", "45", "+/\n", "\u4e16\u754c", " \u10d0", "\u0416"]),
        ("glm4", ["camelCase", "'ll", " ", "123", "45", "+/\n", "\u4e16\u754c", " \u10d0\u0416"]),
        ("deepseek-v3", ["camelCase", "'ll", " ", "123", "45", "+/\n", "\u4e16\u754c", " \u10d0\u0416"]),
        ("deepseek-llm", ["camelCase", "'", "ll", " ", *"12345", "+/", "\n", "\u4e16\u754c", " ", "\u10d0", "\u0416"]),
    ],
)
def test_where_words_end(pre, words):
    text, splitter = "".join(words), built(keys(model="gpt2", pre=pre, tokens=["a"])).backend_tokenizer.pre_tokenizer
    assert [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)] == words


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|end|>", "<|endoftext|>"], ["<|user|>"]),
        (["<|return|>", "<|call|>"], ["<|end|>"]),
        (["<eos>", "<end_of_turn>"], ["</s>"]),
    ],
)
def test_the_tokens_that_end_an_answer(ends, others):
    metadata = keys(model="llama", tokens=ends + others, token_type=[3, 4, 3])
    assert Vocabulary.parse(metadata, 3).end_tokens() == {0, 1}


@pytest.fixture
def save(tiny, tmp_path):
    def save(**changes):
        save_gguf(tmp_path / "tiny.gguf", tiny[1], metadata=vocabulary_of(tiny[0], "gpt-2") | changes)
        return str(tmp_path / "tiny.gguf")

    return save


def test_a_chat_is_that_of_the_folder_and_ends_where_the_file_says(tiny, save):
    wanted = atb.LLM(tiny[0]).chat("a b", max_new_tokens=8)
    assert atb.LLM(save()).chat("a b", max_new_tokens=8) == wanted
    ended = atb.LLM(save(**keys(eot_token_id=wanted.token_ids[0]))).chat("a b", max_new_tokens=8)
    assert (ended.finish_reason, wanted.finish_reason) == ("stop", "length")


def test_a_template_for_tools(save):
    llm = atb.LLM(save(**{"tokenizer.chat_template.tool_use": "{{ tools[0].name }}{{ messages[0].content }}"}))
    assert llm._prompts.chat_ids("b", [{"name": "a"}], None) == llm.tokenizer.encode("ab")


def test_the_commands_take_a_file(tiny, save):
    def output(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), input="a\n")
        assert result.exit_code == 0, result.output
        return result.stdout

    for command in (["generate", "a"], ["chat"]):
        flags = [*command[1:], "--max-new-tokens", 4]
        assert output(command[0], save(), *flags) == output(command[0], tiny[0], *flags)
    assert "launches" in output("explain", save())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (keys(pre=None), "tokenizer.ggml.pre: expected one of gpt-2, .*got 'default'"),
        (keys(model="t5"), "tokenizer.ggml.model: expected one of gpt2, llama, gemma4, got 't5'"),
        (keys(eos_token_id=258), "eos_token_id: expected one of the 258 tokens"),
        (keys(token_type=[1]), "token_type: expected one for each of 258 tokens"),
        (keys(tokens=["a"] * 261), "tokens: expected at most the embedding's 260"),
        (keys(tokens=[1] * 258), "tokens.0: Input should be a valid string"),
        (keys(remove_extra_whitespaces=True), "remove_extra_whitespaces"),
        (keys(suppress_tokens=[5]), "suppress_tokens"),
        (keys(merges=["no such"]), "its vocabulary makes no tokenizer"),
        ({"tokenizer.chat_template": None}, "has no chat template"),
        ({"tokenizer.chat_template": "chatml"}, "tokenizer.chat_template: expected a Jinja template"),
    ],
)
def test_refused_by_name(save, changes, message):
    with refused(message):
        atb.LLM(save(**changes)).chat("a")
