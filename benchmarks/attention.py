"""Paged attention as `LLM` calls it, at the shapes of real models, against the limits of the memory and the arithmetic.

python benchmarks/attention.py [PART_OF_A_NAME ...]

Queries are fp32 and the cache bf16. The floor is the longer of two times: to read the visible keys and values once, and
to do the products in fp32. Loops that do nothing else give both speeds.
"""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import torch

import atb_py as atb
from atb_py.bench.arithmetic import multiplying
from atb_py.bench.bandwidth import reading
from atb_py.bench.floors import filled
from atb_py.bench.timing import Figure, interleave, repeating

BLOCK, ROUNDS = 32, 7
PEERS = Path(".peers")
POOL = 256 << 20  # bytes, which calls take in turn, so that their keys come from memory


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    width: int
    latent_values: int = 0
    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False


class Step(NamedTuple):
    sequences: int
    queries: int  # of each
    context: int


LAYERS = {
    "SmolLM2-135M": Layer(9, 3, 64),
    "DeepSeek-V2-Lite": Layer(16, 1, 576, latent_values=512),
    "Gemma 2 2B": Layer(8, 4, 256, soft_cap=50.0),
    "Gemma 3 1B, full": Layer(4, 1, 256),
    "Gemma 3 1B, window": Layer(4, 1, 256, window=512),
    "Gemma 3 4B, window": Layer(8, 4, 256, window=1024),
    "gpt-oss, full": Layer(64, 8, 64, sinks=True),
    "gpt-oss, window": Layer(64, 8, 64, window=128, sinks=True),
}
STEPS = {"decode": Step(1, 1, 4000), "decode x 8": Step(8, 1, 4000), "prefill": Step(1, 256, 2000)}


def attending(layer: Layer, step: Step, pool: torch.Tensor) -> Callable[[], object]:
    block = (1 if layer.latent_values else 2, layer.kv_heads, BLOCK, layer.width)
    count, each = len(pool) // torch.Size(block).numel(), -(-step.context // BLOCK)
    caches = pool[: count * torch.Size(block).numel()].view(count, *block).permute(1, 0, 3, 2, 4).unbind()
    tables = cycle(
        torch.randperm(count).int()[: count - count % (step.sequences * each)].view(-1, step.sequences, each)
    )
    q = torch.randn(step.sequences * step.queries, layer.heads, layer.width)
    lengths, starts = torch.full((step.sequences,), step.context), torch.arange(step.sequences + 1) * step.queries
    call: Callable[..., torch.Tensor]
    if layer.latent_values:
        call = partial(atb.latent_attention, value_width=layer.latent_values, scale=layer.width**-0.5)
    else:
        sinks = torch.randn(layer.heads) if layer.sinks else None
        call = partial(atb.paged_attention, soft_cap=layer.soft_cap, sinks=sinks)
    return lambda: call(q, *caches, next(tables), lengths, query_start_loc=starts, window=layer.window)


def bytes_and_operations(layer: Layer, step: Step) -> tuple[int, int]:
    seen = [min(step.context - i, layer.window or step.context) for i in range(step.queries)]
    stored = layer.width if layer.latent_values else 2 * layer.width
    size = 2 * (seen[-1] + step.queries - 1) * layer.kv_heads * stored
    operations = 2 * sum(seen) * layer.heads * (layer.width + (layer.latent_values or layer.width))
    return step.sequences * size, step.sequences * operations


def main(parts: list[str]) -> None:
    torch.manual_seed(0)
    for loop in ("read_loop", "multiply_loop"):
        subprocess.run([Path(__file__).parent / "peers" / f"{loop}.sh"], check=True)
    pool = filled(POOL).view(torch.bfloat16).normal_()
    cases = {f"{name}, {kind}": (layer, step) for name, layer in LAYERS.items() for kind, step in STEPS.items()}
    cases = {name: case for name, case in cases.items() if not parts or any(part in name for part in parts)}
    trials = {name: repeating(attending(*case, pool)) for name, case in cases.items()}
    figures = interleave({"byte": reading(PEERS), "operation": multiplying(PEERS, ["fp32"])[1], **trials}, ROUNDS)
    byte, operation = figures["byte"], figures["operation"]
    print(f"{torch.get_num_threads()} threads; medians of {ROUNDS} rounds, with their spread")
    print(f"reading: {1e-9 / byte.median:.1f} GB/s; fp32 multiply-adds: {1e-9 / operation.median:.0f} GFLOP/s")
    for name, case in cases.items():
        (size, work), ours = bytes_and_operations(*case), figures[name]
        rounds = zip(byte.samples, operation.samples, ours.samples, strict=True)
        share = Figure.of([max(size * read, work * multiply) / time for read, multiply, time in rounds])
        limit = "memory" if size * byte.median > work * operation.median else "arithmetic"
        print(f"{name:32}{ours.median * 1e3:8.3f} ms ({ours.spread:3.0%}), {share.median:.0%} of the {limit} limit")


if __name__ == "__main__":
    main(sys.argv[1:])
