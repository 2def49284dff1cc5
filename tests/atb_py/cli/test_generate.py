import io
import re
import subprocess
import sys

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


def test_it_imports_neither_torchs_compiler_nor_transformers(tiny):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from atb_py.cli import main; main()"
    arguments = ["generate", tiny[0], "Hi", "--max-new-tokens=3"]
    run = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    modules = set(run.stdout.splitlines()[-1].split())
    assert "tokenizers" in modules
    assert not modules & {"transformers", "torch._dynamo", "torch._inductor", "sympy", "triton"}
