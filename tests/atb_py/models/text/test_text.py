"""Token ids, chat prompts and decoded text are transformers'."""

import json
import random
import string

import pydantic
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from transformers import AutoTokenizer

import atb_py as atb
from atb_py.models.checkpoints.sources import Folder
from atb_py.models.text import templates
from atb_py.models.text.continuation import Continuation
from atb_py.models.text.tokenizer import text_of

SPECIAL = ["<unk>", "<s>", "</s>"]
MERGES = [("▁", letter) for letter in string.ascii_lowercase]
PIECES = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁.'", *string.ascii_lowercase, *map("".join, MERGES)]
TIDYING = {
    "clean_up_tokenization_spaces": True,
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
}


def text_in(folder):
    return text_of(folder, Folder(folder), 1024)


def sentencepiece(folder, **config):
    """As Llama 2's was first published: it marks spaces in the normalizer, and falls back on bytes."""
    ids = {piece: i for i, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.BPE(ids, MERGES, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens([AddedToken(piece, normalized=True, special=True) for piece in SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | config))
    return text_in(folder)


def test_tokens_that_only_transformers_set_up_gets_right(folder):
    added = {str(len(PIECES)): {"content": "<|turn|>", "special": True, "normalized": False}}
    ids = sentencepiece(folder, added_tokens_decoder=added).encode("a b</s>a<|turn|>")
    assert ids == AutoTokenizer.from_pretrained(folder).encode("a b</s>a<|turn|>")
    assert (ids[3], ids[-1]) == (2, len(PIECES))


@pytest.mark.parametrize(
    "config", [{}, {"model_type": "qwen2"}, {"model_type": "mistral"}, {"tokenizer_class": "GPT2Tokenizer"}], ids=str
)
@pytest.mark.parametrize("named", [None, "LlamaTokenizerFast", "GPT2Tokenizer", "Unheard"])
def test_the_tokenizers_class_is_the_one_that_transformers_chooses(folder, edit_json, config, named):
    edit_json(**config)
    edit_json("tokenizer_config.json", tokenizer_class=named)
    assert type(text_in(folder).tokenizer) is type(AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "tidying"])
def test_text_is_what_the_tokens_add_and_a_stream_takes_nothing_back(folder, kind):
    text = text_in(folder) if kind == "bytes" else sentencepiece(folder, **TIDYING if kind == "tidying" else {})
    tokenizer, pick = AutoTokenizer.from_pretrained(folder), random.Random(0)
    words = ["a", "a b", "a  ", "a\n", "é", "€", "世界", "</s>", "a .", "a n't", "a ' b", "a 've"]
    parts = [tokenizer.encode(word, add_special_tokens=False) for word in words]
    parts += [part[1:] for part in parts] + [[token] for part in parts for token in part] + [[1000]]
    for _ in range(400):
        prompt = tokenizer.encode(pick.choice(["", "one two three four "]) + "x" + "</s>" * pick.choice([0, 0, 9]))
        new = [token for part in pick.choices(parts, k=12) for token in part]
        before, after = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt, prompt + new))
        stepwise, at_once = Continuation(text, prompt, ()), Continuation(text, prompt, ())
        for token in new:
            stepwise.add([token])
            assert after.startswith(before + stepwise.certain)
        at_once.add(new)
        assert before + stepwise.whole == before + at_once.whole == after


def test_a_continuation_keeps_its_leading_space_and_is_not_held_back(tmp_path):
    text = sentencepiece(tmp_path)
    continuation = Continuation(text, text.encode("a"), ())
    continuation.add([PIECES.index("▁b")])
    assert continuation.certain == " b"


def weather(city: str):
    """Tells the weather.

    Args:
        city: Its name.
    """


class Message(pydantic.BaseModel):
    role: str
    content: str | None = None
    tool_calls: list[dict] | None = None


def test_tools_calls_and_variables_reach_the_template(folder):
    template = (
        "{{ tools | tojson }}{{ mood }}{% for m in messages %}{{ m.content or m.tool_calls | tojson }}{% endfor %}"
    )
    (folder / "chat_template.jinja").write_text(template)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "<Zürich>"}}}]}
    messages = [{"role": "user", "content": "a"}, call, {"role": "tool", "content": "rain"}]
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, [weather], mood="glad", return_dict=False)
    llm, extra = atb.LLM(folder), {"tools": [weather], "chat_template_kwargs": {"mood": "glad"}}
    assert "Tells the weather" in llm.tokenizer.decode(ids)
    [expected] = llm.generate([ids], max_new_tokens=9, logprobs=0)
    assert llm.chat([Message(**message) for message in messages], max_new_tokens=9, logprobs=0, **extra) == expected
    assert "".join(llm.stream(messages, max_new_tokens=9, **extra)) == expected.text


def test_tools_that_the_template_drops_are_not_dropped_silently(tiny):
    with pytest.warns(UserWarning, match="does not read `tools`"):
        atb.LLM(tiny[0]).chat("a", tools=[weather], max_new_tokens=1)


def test_a_byte_order_mark_in_the_template_for_tools_is_no_part_of_the_prompt(folder):
    (further := folder / "additional_chat_templates").mkdir()
    (further / "tool_use.jinja").write_text("{{ messages[0].content }}{{ tools | length }}", "utf-8-sig")
    text = text_in(folder)
    assert text.decode(text.encode_chat([{"role": "user", "content": "a"}], [weather], {})) == "a1"


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json", "tokenizer_config.json", "config.json"])
def test_a_byte_order_mark_changes_nothing(folder, name):
    def prompt():
        return text_in(folder).encode_chat([{"role": "user", "content": "a b"}], None, {})

    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    clean = prompt()
    (folder / name).write_text((folder / name).read_text(), "utf-8-sig")
    assert prompt() == clean


@pytest.mark.parametrize(
    "template",
    [
        "{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}",
        "{{ 'a' * 10 ** 10 }}",
        "{% if documents is none and raise_exception %}{{ 'a' | center(10 ** 10) }}{% endif %}",
        "{% set n = namespace(s='a') %}{% for i in range(50) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
    ],
)
def test_a_template_that_loops_or_swells_is_refused(folder, template):
    (folder / "chat_template.jinja").write_text(template + "{{ messages }}")
    with pytest.raises(atb.AtbError, match="took more than 2 s of processor time or 256 MB"):
        text_in(folder).encode_chat([{"role": "user", "content": "a"}], None, {})
    templates.try_out("{{ messages }}", {})
