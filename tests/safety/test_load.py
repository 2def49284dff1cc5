"""Memory stays flat, or grows as the work does, and limits are refused. benchmarks/load.py has the timings."""

import gc
import itertools
import mmap
from pathlib import Path

import pytest
import torch

import atb_py as atb

from helpers import ints, randn, refused


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def growth(work, warm_up, rest):
    for i in range(warm_up):
        work(i)
    before = resident_bytes()
    for i in range(warm_up, warm_up + rest):
        work(i)
    return resident_bytes() - before


def test_the_measure_of_growth_sees_a_leak():
    leaked = []
    assert growth(lambda _: leaked.append(torch.ones(1 << 20)), 1, 100) > 200 << 20


def test_memory_is_flat_over_ten_thousand_shapes():
    weight, x = randn(8, 8), randn(120, 120, 8)
    graph = atb.graph(lambda x: atb.linear(atb.rms_norm(x), weight))
    shapes = list(itertools.product(range(120, 0, -1), repeat=2))

    def work(i):
        part = x.view(-1, 8)[: shapes[i][0] * shapes[i][1]].view(*shapes[i], 8)
        (graph if i % 3 == 0 else atb.softmax)(part)

    # The warm-up fills the caches. A plan takes some kilobytes, so keeping the rest would take tens of megabytes.
    assert growth(work, 3500, 10_000) < 4 << 20


def test_memory_is_flat_over_many_generations(checkpoint):
    llm = atb.LLM(checkpoint, kv_cache_bytes=1 << 20)

    def work(i):
        llm.generate([[i % 100] * (1 + i * 7 % 150)] * (1 + i % 4), max_new_tokens=5)

    assert growth(work, 300, 900) < 4 << 20


@pytest.mark.parametrize("sizes", [lambda n: (n, 1), lambda n: (n, n // 100)], ids=["prompt", "batch"])
def test_the_workspace_grows_only_as_the_tokens_do(checkpoint, sizes):
    llm = atb.LLM(checkpoint, kv_cache_bytes=8 << 20)

    def workspace(tokens, sequences):
        shapes = [
            [tokens],
            [tokens],
            [sequences + 1],
            [sequences],
            [sequences, tokens // sequences // 16 + 1],
            [tokens],
        ]
        batch = atb.Batch(*(atb.TensorSpec(shape, "int32") for shape in shapes))
        return llm.decoder.step.setup([batch, llm._pool.memory]).workspace_size

    assert workspace(*sizes(5000)) <= 10 * workspace(*sizes(500))


def test_a_graph_past_its_limit_is_refused():
    def endless(x):
        while True:
            x = x + 1

    with refused("limit of 50 nodes; raise max_nodes"):
        atb.graph(endless, max_nodes=50)(ints([1]))
    builder = atb.Builder().reshape("a", list, "b").reshape("b", list, "c")
    with refused("limit of 1 nodes; raise max_nodes"):
        builder.build(max_nodes=1)


def test_a_request_past_the_context_or_the_kv_memory_is_refused_before_any_work(checkpoint):
    llm = atb.LLM(checkpoint, kv_cache_bytes=1 << 20)
    llm._pool.memory[0][0].zero_()
    with refused("context of 65536 .*max_position_embeddings"):
        llm.generate([[1], [1] * 65536], max_new_tokens=1)
    with refused(r"KV memory of \d+ tokens; raise kv_cache_bytes to \d+"):
        llm.generate([[1], [1] * 5000], max_new_tokens=1)
    assert not llm._pool.memory[0][0].any()
