"""Stops, penalties, logprobs and grammars, against transformers' logits and the plain formulas."""

import json
import random
import re
import sys
from typing import Literal

import pydantic
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

import atb_py as atb

PROMPT = [5, 9, 200, 9, 31]


@pytest.fixture(scope="module")
def llm(tiny):
    return atb.LLM(tiny[0])


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 0.7},
        {"presence_penalty": -1.5},
        {"frequency_penalty": -0.4},
        {"logit_bias": {9: 9, 4: 7}, "repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.7},
    ],
    ids=str,
)
def test_penalties_and_logprobs(tiny, llm, options):
    [result] = llm.generate([PROMPT], max_new_tokens=40, ignore_eos=True, logprobs=3, **options)
    assert result.token_ids != llm.generate([PROMPT], max_new_tokens=40, ignore_eos=True)[0].token_ids
    ids = torch.tensor([PROMPT + result.token_ids])
    for i, row in enumerate(tiny[1](ids).logits[0, len(PROMPT) - 1 : -1].double()):
        token, raw = result.token_ids[i], row.log_softmax(0)
        wanted = {other: raw[other].item() for other in [token, *raw.topk(3).indices.tolist()]}
        assert result.logprobs[i] == pytest.approx(wanted, abs=3e-4)

        for biased, bias in options.get("logit_bias", {}).items():
            row[biased] += bias
        repetition = RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0))
        row = repetition(ids[:, : len(PROMPT) + i], row[None])[0]
        counts = ids[0, len(PROMPT) : len(PROMPT) + i].bincount(minlength=260)
        row -= options.get("frequency_penalty", 0) * counts + options.get("presence_penalty", 0) * (counts > 0)
        assert token == row.argmax()


def test_a_stop_string_ends_the_text_before_it(llm):
    pick = random.Random(0)
    for seed in range(20):
        options = {"regex": "[abé€ ]{60}", "seed": seed}
        whole = llm.generate("a", **options)[0]
        stops = ["".join(pick.choices("abé€ ", k=pick.randint(1, 4))) for _ in range(2)]
        [result] = llm.generate("a", stop=stops, **options)
        first = min(((at + len(stop), at) for stop in stops if (at := whole.text.find(stop)) >= 0), default=(60, 60))
        assert result.text == whole.text[: first[1]] == "".join(llm.stream("a", stop=stops, **options))
        assert llm.tokenizer.decode(result.token_ids) == whole.text[: first[0]]


def test_why_it_ended(llm):
    [whole] = llm.generate([PROMPT], max_new_tokens=9, ignore_eos=True)
    assert (whole.finish_reason, whole.logprobs) == ("length", None)
    end = whole.token_ids.index(whole.token_ids[4])
    [cut] = llm.generate([PROMPT], max_new_tokens=end + 1, ignore_eos=True, stop_token_ids=[whole.token_ids[4]])
    assert (cut.finish_reason, cut.token_ids) == ("stop", whole.token_ids[: end + 1])
    assert cut.text == llm.generate([PROMPT], max_new_tokens=end, ignore_eos=True)[0].text
    [ended] = llm.generate([PROMPT], logit_bias={llm.tokenizer.eos_token_id: 100})
    assert (ended.finish_reason, ended.text, ended.token_ids) == ("stop", "", [llm.tokenizer.eos_token_id])


class City(pydantic.BaseModel, extra="forbid"):
    name: Literal["Zürich", "Rome"]
    large: bool
    districts: list[pydantic.conint(ge=1, le=99)] = pydantic.Field(max_length=3)


SAVED_ON_WINDOWS = "\ufeff" + json.dumps(City.model_json_schema(), indent=2).replace("\n", "\r\n")


@pytest.mark.parametrize("schema", [City, City.model_json_schema(), SAVED_ON_WINDOWS], ids=type)
def test_a_random_model_writes_valid_json(llm, schema):
    results = llm.generate(["a"] * 6, json_schema=schema, seed=0)
    assert len({repr(City.model_validate_json(result.text)) for result in results}) > 2
    assert {result.finish_reason for result in results} == {"stop"}


def test_a_pattern_may_end_by_the_end_token(llm):
    results = llm.generate(["a"] * 8, regex=r"\d+(\.\d+)?", seed=0, temperature=3, max_new_tokens=400)
    for result in results:
        assert re.fullmatch(r"\d+(\.\d+)?", result.text)
    assert llm.tokenizer.eos_token_id in {result.token_ids[-1] for result in results}


def test_a_pattern_for_a_model_without_an_end_token(folder, edit_json):
    edit_json("tokenizer_config.json", without=["eos_token"])
    assert atb.LLM(folder).generate("a", regex="!{3}")[0].text == "!!!"  # which is token 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "("}, "regex: "),
        ({"regex": 5}, "regex: expected a string"),
        ({"json_schema": "{"}, "json_schema: "),
        ({"json_schema": 5}, "json_schema: expected"),
        ({"json_schema": {"type": "text"}}, "json_schema: "),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {}, "regex": "a"}, "one of them"),
    ],
    ids=str,
)
def test_a_bad_grammar_is_refused_at_once(llm, options, message):
    with pytest.raises(atb.AtbError, match=message):
        llm.stream("a", **options)


def test_without_llguidance_the_extra_is_named(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(atb.AtbError, match=r"atb-py\[structured\]"):
        atb.LLM(tiny[0]).generate("a", regex="a")
