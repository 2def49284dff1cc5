"""`atb generate`."""

import sys
import time
from collections.abc import Iterator
from typing import Annotated

import typer

from atb_py.cli.loading import Device, Dtype, Model, Precision, Quantize, load
from atb_py.errors import expect, printable
from atb_py.models.llm import Options


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="What to answer or continue; - reads it from standard input.")],
    max_new_tokens: Annotated[int | None, typer.Option(help="By default 256.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Greedy, unless a sampling option is given.")] = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    ignore_eos: bool = False,
    chat: Annotated[bool, typer.Option(help="Use the chat template, if the model has one.")] = True,
    system: Annotated[str | None, typer.Option(help="A system message for the chat template.")] = None,
    device: Device = "cpu",
    dtype: Dtype = None,
    quantize: Quantize = None,
    precision: Precision = "fast",
    kv_cache_bytes: int | None = None,
) -> None:
    """Stream a model's answer to a prompt. The speed goes to standard error."""
    expect(chat or system is None, "--system", "the chat template", "--no-chat")
    text = sys.stdin.read() if prompt == "-" else prompt
    llm = load(model, device=device, dtype=dtype, quantize=quantize, precision=precision, kv_cache_bytes=kv_cache_bytes)
    roles = {"system": system, "user": text}
    messages = [{"role": role, "content": content} for role, content in roles.items() if content is not None]
    templated = system is not None or (chat and llm._text.chat_template)
    options = Options(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        ignore_eos=ignore_eos,
    )
    tokens = llm._stream_tokens(messages if templated else text, options)
    times = [time.perf_counter()]

    def timed() -> Iterator[int]:
        for token in tokens:
            times.append(time.perf_counter())
            yield token

    for piece in llm._text.decode_stream(timed()):
        print(printable(piece), end="", flush=True)
    print()
    if count := len(times) - 1:
        rate = f", then {(count - 1) / (times[-1] - times[1]):.1f} tokens/s" if count > 1 else ""
        print(f"{count} tokens: the first after {times[1] - times[0]:.2f} s{rate}", file=sys.stderr)
