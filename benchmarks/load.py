"""How time grows at ten times the prompt, the batch and the graph, and with more threads than cores."""

import os
import statistics
import time
from collections.abc import Callable

import torch

import atb_py as atb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 3


def compare(title: str, usual: Callable[[], object], loaded: Callable[[], object]) -> None:
    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    usual()
    pairs = [(seconds(usual), seconds(loaded)) for _ in range(ROUNDS)]
    ratios = [b / a for a, b in pairs]
    base = statistics.median(a for a, _ in pairs)
    print(f"{title:44} {base:6.3f} s  x{statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})")


def plan(nodes: int) -> None:
    weight = torch.randn(64, 64)

    def layers(x: torch.Tensor) -> torch.Tensor:
        for _ in range(nodes // 4):
            x = x + atb.linear(atb.rms_norm(x), weight).tanh()
        return x

    atb.graph(layers).setup([torch.empty(4, 64)])


def main() -> None:
    llm, cores = atb.LLM(MODEL), len(os.sched_getaffinity(0))

    def generate(prompt: int, batch: int, new: int, threads: int = cores) -> Callable[[], object]:
        def work() -> object:
            torch.set_num_threads(threads)
            return llm.generate([range(1, prompt + 1)] * batch, max_new_tokens=new, ignore_eos=True)

        return work

    compare("prompt of 100 tokens, then 1,000", generate(100, 1, 1), generate(1000, 1, 1))
    compare("batch of 2, then 20", generate(8, 2, 8), generate(8, 20, 8))
    compare("planning 1,000 nodes, then 10,000", lambda: plan(1000), lambda: plan(10_000))
    compare(f"decode on {cores} threads, then {8 * cores}", generate(8, 1, 24), generate(8, 1, 24, 8 * cores))


if __name__ == "__main__":
    main()
