"""What prefix reuse, speculation, an adapter, a grammar and penalties gain or cost, each against plain decoding.

The two sides of a row take turns, and the ratio is taken within each round. Every output is checked.
"""

import json
import re
import tempfile
import time
from difflib import SequenceMatcher
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import typer
from safetensors.torch import save_file

import atb_py as atb
from atb_py.bench.report import machine
from atb_py.bench.timing import interleave, paired, timed
from atb_py.models.families.written.weights import weight_shapes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = {"max_new_tokens": 64, "ignore_eos": True}
PROSE = " ".join((topics["objects"] + topics["execmodel"]).split())
CODE = """def mean(values):
    if not values:
        raise ValueError("the mean of nothing is undefined")
    total = 0
    for value in values:
        total += value
    return total / len(values)
"""
PASSAGE = (
    "The lighthouse stood at the end of a long spit of sand, where the river met the sea. Every evening the keeper "
    "climbed the ninety steps to the lamp, trimmed the wick and polished the great lens until it shone. Ships that "
    "passed in the night knew the coast by its slow white beam, and their captains wrote its name in their logs."
)
OPEN_ENDED = ["Write a story about a lighthouse keeper.", "Why is the sky blue?", "How do I bake bread?"]
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.3, "logit_bias": {100: -5}}
CITY = {"name": {"type": "string", "maxLength": 20}, "people": {"type": "integer", "minimum": 0, "maximum": 10**8}}
SCHEMA = {
    "type": "array",
    "minItems": 3,
    "maxItems": 3,
    "items": {"type": "object", "properties": CITY, "required": [*CITY], "additionalProperties": False},
}


def per_token(llm, questions, expected, **options):
    """A trial. Its short prompts count too, on both sides alike."""

    def trial():
        start = time.perf_counter()
        results = [llm.chat(question, **options) for question in questions]
        seconds = time.perf_counter() - start
        assert results == expected, results
        return seconds / sum(len(result.token_ids) for result in results)

    return trial


def new_turn(load):
    """Each round asks something new, so that only the conversation before it is found."""
    plain, reusing, answers = load(enable_prefix_caching=False), load(), []
    history = [{"role": "user", "content": plain.tokenizer.decode(plain.tokenizer.encode(PROSE[:9000])[:1460])}]
    history.append({"role": "assistant", "content": reusing.chat(history, max_new_tokens=16).text})

    def trial(llm):
        messages = [*history, {"role": "user", "content": f"{len(answers) // 2}. What is an object?"}]
        seconds = timed(lambda: answers.append(llm.chat(messages, max_new_tokens=1, logprobs=1)))
        assert llm is plain or answers[-1] == answers[-2]
        return seconds

    return partial(trial, plain), partial(trial, reusing)


def lookup(questions, load):
    plain, drafting = load(), load(speculate="lookup")
    expected = [plain.chat(question, **TOKENS) for question in questions]
    return [per_token(llm, questions, expected, **TOKENS) for llm in (plain, drafting)]


def copying(load):
    """The answer is the passage with a few more commas."""
    question = f"Fix the grammar: {PASSAGE}"
    answer = load().chat(question, **TOKENS).text
    assert SequenceMatcher(None, answer, PASSAGE[: len(answer)], autojunk=False).ratio() > 0.9, answer
    return lookup([question], load)


def option(llm, question, valid, **options):
    """The plain side writes as many tokens. The other must write something else, and the same each time."""
    changed = llm.chat(question, **options)
    same_length = TOKENS | {"max_new_tokens": len(changed.token_ids)}
    usual = llm.chat(question, **same_length)
    assert changed.token_ids != usual.token_ids
    assert valid(changed.text), changed.text
    return per_token(llm, [question], [usual], **same_length), per_token(llm, [question], [changed], **options)


def adapter(folder, load, rank=16):
    llm, tensors = load(), {}
    torch.manual_seed(0)
    for name, shape in weight_shapes(llm._config.config).items():
        if name.endswith("_proj.weight"):
            module = "base_model.model." + name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = 0.05 * torch.randn(rank, shape[1])
            tensors[f"{module}.lora_B.weight"] = 0.05 * torch.randn(shape[0], rank)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return option(llm, OPEN_ENDED[0], bool, lora=folder, **TOKENS)


def schema(load):
    question = "List three cities and their people, in JSON."
    return option(load(), question, lambda text: len(json.loads(text)) == 3, json_schema=SCHEMA)


def penalties(load):
    return option(load(), OPEN_ENDED[0], bool, **PENALTIES, **TOKENS)


def report(title, plain, other, rounds):
    """Each trial gives seconds. The first turn makes the plans, and is not counted."""
    plain(), other()
    base, figure = interleave({"plain": plain, "other": other}, rounds).values()
    ratio = paired(base, figure)
    times = [f"{x.median * 1e3:8.2f} ms ±{x.spread / 2:<3.0%}" for x in (base, figure)]
    print(f"{title:46} {times[0]} {times[1]} {ratio.median:6.2f}x ±{ratio.spread / 2:.0%}", flush=True)


def main(model: str = MODEL, int8: bool = False, rounds: int = 7, only: str = ""):
    """`only` is a pattern that picks rows."""
    load = cache(partial(atb.LLM, model, quantize="int8" if int8 else None))
    print(machine(torch.device("cpu")))
    print(f"{'':46} {'plain':>11}      {'with it':>11}      {'speed':>7}")
    with tempfile.TemporaryDirectory() as folder:
        rows = {
            "the first token of a turn after 1,500 tokens": new_turn,
            "lookup, copying from the prompt": copying,
            "lookup, rewriting the prompt's code": partial(lookup, [f"Repeat this code exactly:\n\n{CODE}"]),
            "lookup, open-ended": partial(lookup, OPEN_ENDED),
            "a rank-16 adapter on all projections": partial(adapter, Path(folder)),
            "a JSON schema": schema,
            "all penalties and a bias": penalties,
        }
        for title, trials in rows.items():
            if re.search(only, title):
                report(title, *trials(load), rounds)


if __name__ == "__main__":
    typer.run(main)
