"""Threads, fork and Ctrl-C."""

import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

import atb_py as atb

from helpers import bits, ints, randn, refused, run_python, threads


def mlp():
    up, down = randn(512, 128, seed=1), randn(128, 256, seed=2)
    return atb.graph(lambda x: x + atb.linear(atb.swiglu(atb.linear(atb.rms_norm(x), up)), down))


def in_eight_threads(function):
    start = threading.Barrier(8)

    def together(i):
        start.wait()
        return function(i)

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(together, range(8)))


def test_eight_threads_on_one_plan():
    inputs = randn(8, 40, 128)
    with threads(2):
        plan = mlp().setup([inputs[0]])
    results = in_eight_threads(lambda i: {bits(plan.execute([inputs[i]]))[0] for _ in range(50)})
    assert results == [set(bits(plan.execute([x]))) for x in inputs]


def test_eight_threads_plan_one_graph_at_once():
    def work(graph, i):
        return bits([graph(randn(rows, 128, seed=i)) for rows in range(1 + i, 60, 5)])

    shared, alone = mlp(), mlp()
    assert in_eight_threads(lambda i: work(shared, i)) == [work(alone, i) for i in range(8)]


def test_one_threads_bad_index_is_not_anothers_error():
    table = randn(4, 50_000)

    def work(i):
        for _ in range(30):
            if i < 4:
                assert torch.equal(atb.gather(table, ints([i] * 4)), table[[i] * 4])
            else:
                with refused(f"got {i} at"):
                    atb.gather(table, ints([i] * 4))

    in_eight_threads(work)


def test_fork_after_a_threaded_call():
    run = run_python("""
        import os, signal, torch, atb_py as atb

        torch.set_num_threads(2)
        x = torch.randn(300, 1000)
        expected = atb.softmax(x)
        for _ in range(3):
            if (child := os.fork()) == 0:
                signal.alarm(300)
                os._exit(not (atb.softmax(x).equal(expected) and atb.softmax(x[1:]).equal(expected[1:])))
            assert os.waitpid(child, 0)[1] == 0
            assert atb.softmax(x).equal(expected)
    """)
    assert run.returncode == 0, run.stderr


@contextmanager
def ctrl_c_once(has_begun):
    """Sends this process SIGINT, from a thread that could not run unless kernels released the GIL."""
    ended = threading.Event()

    def watch():
        while not has_begun():
            if ended.wait(0.001):
                return
        os.kill(os.getpid(), signal.SIGINT)

    # Python drops an interrupt that lands in the collector's callbacks, such as hypothesis's, or in a finalizer.
    gc.disable()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        ended.set()
        watcher.join()
        signal.signal(signal.SIGINT, before)
        gc.enable()


def test_ctrl_c_stops_a_native_call_between_launches():
    accumulate = atb.Operation(atb.LinearParam(has_bias=False, en_accum=True))
    graph = atb.graph(lambda x, total: [accumulate.forward([x, x, total]) for _ in range(2000)][-1])
    x, total = torch.ones(512, 512), torch.zeros(512, 512)
    plan = graph.setup([x, total])
    with ctrl_c_once(lambda: total[0, 0] > 0):
        plan.execute([x, total])
    assert total.max() < 512 * 2000


def test_ctrl_c_in_a_long_prefill_leaves_the_llm_working(checkpoint):
    llm = atb.LLM(checkpoint, kv_cache_bytes=64 << 20)
    expected, memory = llm.generate([[1, 2, 3]], max_new_tokens=8), llm._pool.memory[0][0]
    # The second round would be refused if the first had kept its share of the KV memory.
    for _ in range(2):
        memory.zero_()
        with ctrl_c_once(lambda: memory.flatten()[:: 16 * 64].count_nonzero() > 100):
            llm.generate([[5] * 60_000], max_new_tokens=1)
        assert llm.generate([[1, 2, 3]], max_new_tokens=8) == expected
