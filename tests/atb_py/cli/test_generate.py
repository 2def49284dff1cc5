import io
import re
import subprocess
import sys
from importlib import metadata

import atb_py as atb
from atb_py.errors import printable


def test_it_answers_by_the_chat_template_and_tells_its_speed(tiny, command):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = atb.LLM(tiny[0]).chat(messages, max_new_tokens=99, top_k=200, seed=1).text
    status, (out, err) = command(
        "generate", tiny[0], "Hi", "--system=Be brief.", "--max-new-tokens=99", "--top-k=200", "--seed=1"
    )
    assert status == 0
    assert out == printable(expected) + "\n" != expected + "\n"
    assert re.fullmatch(r"99 tokens: the first after [\d.]+ s, then [\d.]+ tokens/s\n", err)


def test_it_continues_standard_input(tiny, command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Once"))
    [expected] = atb.LLM(tiny[0]).generate(["Once"], max_new_tokens=20)
    assert (
        command("generate", tiny[0], "-", "--no-chat", "--max-new-tokens=20")[1].out == printable(expected.text) + "\n"
    )


def test_a_damaged_model_gets_one_line(folder, command):
    (folder / "config.json").write_text("[]")
    assert command("generate", folder, "Hi") == (
        f"atb: {folder}/config.json: expected a JSON object, got list",
        ("", ""),
    )


def test_stops_and_patterns(tiny, command):
    assert command("generate", tiny[0], "Hi", "--regex=one two", "--stop=x", "--stop=tw")[1].out == "one \n"


def test_the_version(command):
    assert command("--version") == (0, (f"atb-py {metadata.version('atb-py')}\n", ""))


def test_transformers_waits_for_text_and_torchs_compiler_is_never_imported(tiny):
    script = """
import sys
from atb_py.cli import main
from atb_py import LLM
llm = LLM(sys.argv[1])
llm.logits([1, 2])
print(*sys.modules)
llm.chat("Hi", max_new_tokens=3)
print(*sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script, tiny[0]], capture_output=True, text=True, check=True)
    before, after = (set(line.split()) for line in run.stdout.splitlines())
    assert "transformers" in after - before
    assert not after & {"torch._dynamo", "torch._inductor", "triton"}
