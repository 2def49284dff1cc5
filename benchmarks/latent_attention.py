"""MultiLatentAttention's decode at DeepSeek's widths, against the limits of the memory and of the arithmetic.

python benchmarks/latent_attention.py

The floor is the longer of two times: to read the cache once, and to do the products. Loops that do nothing else give
both speeds. For bf16, torch's large product sets the second where it is faster, as it is on a matrix unit.
"""

import subprocess
from itertools import cycle, product
from pathlib import Path

import torch

import atb_py as atb
from atb_py.bench.arithmetic import multiplying
from atb_py.bench.bandwidth import reading
from atb_py.bench.floors import filled
from atb_py.bench.timing import Figure, Trial, interleave, repeating
from atb_py.check.compare import error

CONTEXT, BLOCK, LATENT, ROTARY, SCALE = 4096, 128, 512, 64, 192**-0.5
SHAPES = ((1, 16), (8, 16), (1, 128), (8, 128))  # sequences and heads: DeepSeek-V2-Lite has 16, and V3 128
POOL = 64  # sequences in the cache, which calls take in turn, so that their keys come from memory
ROUNDS = 9
DTYPES = (torch.float16, torch.bfloat16)
PEERS = Path(".peers")


def cache_of(width: int, dtype: torch.dtype) -> torch.Tensor:
    blocks = POOL * CONTEXT // BLOCK
    return filled(2 * blocks * BLOCK * width).view(dtype).view(blocks, BLOCK, 1, width).normal_()


def decoding(sequences: int, heads: int, caches: list[torch.Tensor]) -> Trial:
    operation = atb.Operation(atb.MultiLatentAttentionParam(heads, SCALE, 1, cache_mode="KROPE_CTKV"))
    queries = [torch.randn(sequences, heads, width).to(caches[0].dtype) for width in (LATENT, ROTARY)]
    tables = torch.randperm(len(caches[0])).int().view(-1, sequences, CONTEXT // BLOCK)
    calls = [[*queries, *caches, table, torch.full((sequences,), CONTEXT)] for table in tables]

    keys = torch.cat([cache[tables[0, -1]].view(CONTEXT, -1) for cache in caches], 1).double()
    truth = (torch.cat(queries, 2)[-1].double() @ keys.T * SCALE).softmax(1) @ keys[:, :LATENT]
    if error(operation.forward(calls[0])[0][-1], truth) > 1:
        raise SystemExit(f"{sequences} sequences of {heads} heads: the result is wrong")
    turns = cycle(calls)
    return repeating(lambda: operation.forward(next(turns)))


def against_limits(sequences: int, heads: int, ours: Figure, byte: Figure, operation: Figure) -> str:
    keys = sequences * CONTEXT
    size, work = 2 * keys * (LATENT + ROTARY), 2 * keys * heads * (2 * LATENT + ROTARY)
    rounds = zip(byte.samples, operation.samples, ours.samples, strict=True)
    share = Figure.of([max(size * read, work * multiply) / time for read, multiply, time in rounds])
    limit = "memory" if size * byte.median > work * operation.median else "arithmetic"
    return (
        f"{sequences} x {heads:3} heads: {ours.median * 1e3:6.2f} ms ({ours.spread:.0%}), "
        f"{share.median:.0%} of the {limit} limit ({share.spread:.0%})"
    )


def main() -> None:
    torch.manual_seed(0)
    for loop in ("read_loop", "multiply_loop"):
        subprocess.run([Path(__file__).parent / "peers" / f"{loop}.sh"], check=True)
    caches = {dtype: [cache_of(width, dtype) for width in (LATENT, ROTARY)] for dtype in DTYPES}
    (_, in_fp32), (name, in_any) = multiplying(PEERS, ["fp32"]), multiplying(PEERS, ["fp32", "bf16"])
    trials = {"byte": reading(PEERS), "fp32": in_fp32, "any": in_any}
    trials |= {str((dtype, shape)): decoding(*shape, caches[dtype]) for dtype, shape in product(DTYPES, SHAPES)}
    figures = interleave(trials, ROUNDS)
    byte, loop, large = figures["byte"], figures["fp32"], figures["any"]
    print(f"{torch.get_num_threads()} threads, context {CONTEXT}; medians of {ROUNDS} rounds, with their spread")
    print(f"reading: {1e-9 / byte.median:.1f} GB/s ({byte.spread:.0%})")
    print(f"fp32 multiply-adds: {1e-9 / loop.median:.0f} GFLOP/s ({loop.spread:.0%})")
    print(f"for bf16, the {name}: {1e-9 / large.median:.0f} GFLOP/s ({large.spread:.0%})")
    for dtype, shape in product(DTYPES, SHAPES):
        operation = large if dtype == torch.bfloat16 else loop
        print(f"{dtype!s:14} {against_limits(*shape, figures[str((dtype, shape))], byte, operation)}")


if __name__ == "__main__":
    main()
