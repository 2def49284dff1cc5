"""MultiLatentAttention's decode at DeepSeek's widths, against the limits of the memory and of the arithmetic.

python benchmarks/latent_attention.py

The floor is the longer of two times: to read the cache once, and to do the products at the speed of torch's large one.
"""

from itertools import cycle
from pathlib import Path

import torch

import atb_py as atb
from atb_py.bench.bandwidth import reading
from atb_py.bench.floors import multiplying
from atb_py.bench.timing import Figure, Trial, interleave, repeating
from atb_py.check.compare import error

CONTEXT, BLOCK, LATENT, ROTARY, SCALE = 4096, 128, 512, 64, 192**-0.5
SHAPES = ((1, 16), (8, 16), (1, 128), (8, 128))  # sequences and heads: DeepSeek-V2-Lite has 16, and V3 128
POOL = 64  # sequences in the cache, which calls take in turn, so that their keys come from memory
ROUNDS = 15


def decoding(sequences: int, heads: int, caches: list[torch.Tensor]) -> Trial:
    operation = atb.Operation(atb.MultiLatentAttentionParam(heads, SCALE, 1, cache_mode="KROPE_CTKV"))
    queries = [torch.randn(sequences, heads, width).bfloat16() for width in (LATENT, ROTARY)]
    tables = torch.randperm(len(caches[0])).int().view(-1, sequences, CONTEXT // BLOCK)
    calls = [[*queries, *caches, table, torch.full((sequences,), CONTEXT)] for table in tables]

    keys = torch.cat([cache[tables[0, -1]].view(CONTEXT, -1) for cache in caches], 1).double()
    truth = (torch.cat(queries, 2)[-1].double() @ keys.T * SCALE).softmax(1) @ keys[:, :LATENT]
    if error(operation.forward(calls[0])[0][-1], truth) > 1:
        raise SystemExit(f"{sequences} sequences of {heads} heads: the result is wrong")
    turns = cycle(calls)
    return repeating(lambda: operation.forward(next(turns)))


def main() -> None:
    torch.manual_seed(0)
    blocks = POOL * CONTEXT // BLOCK
    caches = [torch.randn(blocks, BLOCK, 1, width, dtype=torch.bfloat16) for width in (LATENT, ROTARY)]
    dtype, product = multiplying(int8=False)
    trials = {"byte": reading(Path(".peers")), "operation": product}
    figures = interleave(trials | {str(shape): decoding(*shape, caches) for shape in SHAPES}, ROUNDS)
    byte, operation = figures["byte"], figures["operation"]
    print(f"{torch.get_num_threads()} threads, context {CONTEXT}, bf16; medians of {ROUNDS} rounds, with their spread")
    print(f"reading: {1e-9 / byte.median:.1f} GB/s ({byte.spread:.0%})")
    print(f"torch's {dtype} product: {1e-9 / operation.median:.0f} GFLOP/s ({operation.spread:.0%})")
    for sequences, heads in SHAPES:
        keys, ours = sequences * CONTEXT, figures[str((sequences, heads))]
        size, work = 2 * keys * (LATENT + ROTARY), 2 * keys * heads * (2 * LATENT + ROTARY)
        rounds = zip(byte.samples, operation.samples, ours.samples, strict=True)
        share = Figure.of([max(size * read, work * multiply) / time for read, multiply, time in rounds])
        limit = "memory" if size * byte.median > work * operation.median else "arithmetic"
        print(
            f"{sequences} x {heads:3} heads: {ours.median * 1e3:6.2f} ms ({ours.spread:.0%}), "
            f"{share.median:.0%} of the {limit} limit ({share.spread:.0%})"
        )


if __name__ == "__main__":
    main()
