"""Calls from several threads, and open streams, share one running batch."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import atb_py as atb
from atb_py.models.generation.request import Request

BLOCK_BYTES = 32 * 2 * 2 * 2 * 12 * 4
LONG = {"max_new_tokens": 100, "ignore_eos": True, "seed": 0}


@pytest.fixture(scope="module")
def llm(tiny):
    return atb.LLM(tiny[0])


def together(*calls):
    barrier = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: (barrier.wait(), call())[1], calls, timeout=60))


def test_threads_share_steps(llm, steps):
    alone, seen = [llm.generate(prompt, **LONG)[0].text for prompt in "abcd"], steps(llm)
    assert together(*(lambda prompt=prompt: "".join(llm.stream(prompt, **LONG)) for prompt in "abcd")) == alone
    assert len(seen) < 300


def test_calls_of_every_kind_wait_for_memory(tiny, llm):
    def calls(model):
        return [
            lambda: model.generate(["a", "b"], **LONG),
            torch.inference_mode()(lambda: model.logits("c" * 120).tolist()),
            lambda: "".join(model.stream("d", **LONG)),
        ]

    assert together(*calls(atb.LLM(tiny[0], kv_cache_bytes=4 * BLOCK_BYTES))) == [call() for call in calls(llm)]


def test_a_stream_that_is_not_read_holds_nobody_up(tiny, llm, steps):
    small = atb.LLM(tiny[0], kv_cache_bytes=4 * BLOCK_BYTES)
    stream = small.stream("a", **LONG)
    first = next(stream)
    assert small.generate("b", **LONG) == llm.generate("b", **LONG)
    assert first + "".join(stream) == llm.generate("a", **LONG)[0].text

    next(small.stream("a", **LONG))  # and one that is dropped costs nothing more
    seen = steps(small)
    small.generate("b", **LONG)
    assert len(seen) == 100


def test_one_calls_error_is_its_own(llm):
    failing = llm.stream("a", regex="aaab", logit_bias={llm.tokenizer.encode("b")[0]: -float("inf")})
    assert next(failing) == "a"
    assert len(llm.generate("b", **LONG)[0].token_ids) == 100
    with pytest.raises(atb.AtbError, match="no token is left"):
        list(failing)


@pytest.fixture
def _interruptible():
    """A shell's background jobs ignore Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("_interruptible")
def test_ctrl_c_in_one_call_leaves_the_others_whole(llm, monkeypatch):
    """It comes after the other's random number is drawn, and before its token is added."""
    expected, stream = llm.generate("a", **LONG)[0].text, llm.stream("a", **LONG)
    first, choose = next(stream), Request._choose
    with monkeypatch.context() as patch:
        patch.setattr(Request, "_choose", lambda *args: (choose(*args), signal.raise_signal(signal.SIGINT))[0])
        with pytest.raises(KeyboardInterrupt):
            llm.generate("b", **LONG)
    assert first + "".join(stream) == expected
