"""The costs around the kernels: a call, a new plan, sampling, starting up, and memory."""

import compileall
import itertools
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial

import torch

import atb_py as atb
from atb_py.bench.report import Row
from atb_py.bench.timing import Figure, Trial, interleave, repeating, timed
from atb_py.models.checkpoints.files import weight_files
from atb_py.models.checkpoints.hub import find_folder
from atb_py.models.generation.sampling import Sampling

_PROMPT = "What is a tensor?"

_OUR_COMMAND = "from atb_py.cli import main; main()"
_TRANSFORMERS_SCRIPT = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=sys.argv[3])
ids = model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=1, do_sample=False)
print(tokenizer.decode(ids[0, -1:]), flush=True)
"""
_MEMORY_SCRIPT = """
import re, sys, torch
def peak(): return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
import atb_py
atb_py.LLM(sys.argv[1]).generate([sys.argv[2]], max_new_tokens=32, ignore_eos=True)
print(peak() - before)
"""


def host_rows(model: str, only: str, rounds: int) -> Iterator[Row]:
    for name, measure in {
        "unit call": _unit_call,
        "new plan": _new_plan,
        "sampling": _sampling,
        "first token": _first_token,
        "peak memory": _peak_memory,
    }.items():
        if re.search(only, name, re.IGNORECASE):
            yield from measure(str(find_folder(model)), rounds)


def _against(name: str, ours: Trial, peer: str, theirs: Trial, rounds: int) -> Row:
    figures = interleave({"ours": ours, peer: theirs}, rounds)
    return Row(name, figures["ours"], peer, figures[peer])


def _unit_call(_folder: str, rounds: int) -> Iterator[Row]:
    x, gamma = torch.randn(1, 576), torch.randn(576)
    ours, theirs = partial(atb.rms_norm, x, gamma, 1e-6), partial(torch.nn.functional.rms_norm, x, (576,), gamma, 1e-6)
    torch.testing.assert_close(ours(), theirs())
    yield _against("unit call: rms_norm [1, 576]", repeating(ours), "F.rms_norm", repeating(theirs), 3 * rounds)


def _decode_step(llm: atb.LLM) -> Trial:
    return repeating(partial(llm.decoder.step, llm._example_batch(1), llm._pool.memory))


def _new_plan(folder: str, rounds: int) -> Iterator[Row]:
    llm, counts = atb.LLM(folder), itertools.count(2)

    def plan() -> float:
        return timed(partial(llm.decoder.step.setup, [llm._example_batch(next(counts)), llm._pool.memory]))

    yield _against("new plan: another token count", plan, "one decode step", _decode_step(llm), 3 * rounds)


def _sampling(folder: str, rounds: int) -> Iterator[Row]:
    llm = atb.LLM(folder)
    logits, sampling = llm.logits(_PROMPT)[-1].numpy(), Sampling(temperature=0.8, top_k=50, top_p=0.9)
    ours = repeating(partial(sampling.choose, logits, 0.5))
    yield _against("sampling: top-k and top-p", ours, "one decode step", _decode_step(llm), 3 * rounds)


def _until_output(script: str, *arguments: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-c", script, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        first, elapsed = process.stdout.read(1), time.perf_counter() - start
        process.stdout.read()
    if process.returncode or not first:
        raise atb.AtbError(f"this failed: {subprocess.list2cmdline(command)}")
    return elapsed


def _first_token(folder: str, rounds: int) -> Iterator[Row]:
    trials: dict[str, Trial] = {
        "ours": partial(_until_output, _OUR_COMMAND, "generate", folder, _PROMPT, "--no-chat", "--max-new-tokens=1"),
        "transformers": partial(_until_output, _TRANSFORMERS_SCRIPT, folder, _PROMPT, "auto"),
        "floor": partial(_until_output, "import torch; print(flush=True)"),
    }
    # An installed package has its bytecode compiled, as the peer's is. A checkout may not.
    for package in ("atb_py", "atb_py.graphs", "atb_py.kernels", "atb_py.ops", "atb_py.tiling"):
        compileall.compile_dir(next(iter(sys.modules[package].__path__)), quiet=1)
    ours, theirs, floor = interleave(trials, rounds).values()
    yield Row("first token: from process start", ours, "a transformers script", theirs, "import torch", floor)


def _peak_memory(folder: str, _rounds: int) -> Iterator[Row]:
    peaks = [float(subprocess.check_output([sys.executable, "-c", _MEMORY_SCRIPT, folder, _PROMPT])) for _ in range(3)]
    size = Figure.of([sum(path.stat().st_size for path in weight_files(find_folder(folder))[0])] * len(peaks))
    yield Row("peak memory: above import torch", Figure.of(peaks), "the checkpoint", size, unit="bytes")
