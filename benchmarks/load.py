"""How time and memory grow at ten times the prompt, the batch and the graph, and with more threads than free cores."""

import os
import subprocess
import sys
import tracemalloc
from contextlib import ExitStack
from functools import partial

import torch

import atb_py as atb
from atb_py.bench.timing import Figure, timed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORES, ROUNDS = len(os.sched_getaffinity(0)), 5


def compare(title, usual, loaded, memory=None):
    """Each trial gives its seconds."""
    usual(), loaded()
    pairs = [(usual(), loaded()) for _ in range(ROUNDS)]
    base, ratio = Figure.of([a for a, _ in pairs]), Figure.of([b / a for a, b in pairs])
    growth = f"  memory x{memory[1] / memory[0]:.1f}" if memory else ""
    print(f"{title:48} {base.median:6.3f} s  time x{ratio.median:.1f} ±{ratio.spread / 2:.0%}{growth}", flush=True)


def generate(llm, prompt, batch, new, threads=CORES):
    torch.set_num_threads(threads)
    return timed(lambda: llm.generate([range(1, prompt + 1)] * batch, max_new_tokens=new, ignore_eos=True))


def beside_busy_processes(trial):
    """As many as there are cores, so that half of each core is left."""
    with ExitStack() as stack:
        for _ in range(CORES):
            spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
            process = stack.enter_context(subprocess.Popen(spin, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            process.stdout.readline()
        return trial()


def plan(nodes):
    weight = torch.randn(64, 64)

    def layers(x):
        for _ in range(nodes // 4):
            x = x + atb.linear(atb.rms_norm(x), weight).tanh()
        return x

    return timed(lambda: atb.graph(layers).setup([torch.empty(4, 64)]))


def python_peak(work):
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def main():
    run = partial(generate, atb.LLM(MODEL, enable_prefix_caching=False))
    compare("prompt of 200 tokens, then 2,000", partial(run, 200, 1, 1), partial(run, 2000, 1, 1))
    compare("batch of 8, then 80", partial(run, 8, 8, 16), partial(run, 8, 80, 16))
    plans = partial(plan, 1000), partial(plan, 10_000)
    compare("planning 1,000 nodes, then 10,000", *plans, memory=list(map(python_peak, plans)))
    for name, work in {"decode": partial(run, 8, 1, 48), "prefill": partial(run, 256, 1, 1)}.items():
        for factor in (2, 8):
            compare(f"{name} on {CORES} threads, then {factor * CORES}", work, partial(work, threads=factor * CORES))
        compare(f"{name} alone, then beside {CORES} busy processes", work, partial(beside_busy_processes, work))


if __name__ == "__main__":
    main()
