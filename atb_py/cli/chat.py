"""`atb chat`."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress

from atb_py.cli.answering import Lora, NewTokens, System, Temperature
from atb_py.cli.loading import Device, Dtype, KvCacheDtype, Model, Precision, Quantize, Revision, Speculate
from atb_py.errors import AtbError, printable
from atb_py.models.generation.options import Options
from atb_py.models.llm import LLM

_HELP = "Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves."


def chat(
    model: Model,
    system: System = None,
    max_new_tokens: NewTokens = None,
    temperature: Temperature = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    seed: int | None = None,
    repetition_penalty: float | None = None,
    lora: Lora = None,
    speculate: Speculate = None,
    revision: Revision = None,
    device: Device = "cpu",
    dtype: Dtype = None,
    quantize: Quantize = None,
    precision: Precision = "fast",
    kv_cache_dtype: KvCacheDtype = None,
    kv_cache_bytes: int | None = None,
) -> None:
    """Talk with a model, a line at a time. Ctrl-C stops the answer, and Ctrl-D leaves."""
    llm = LLM(
        model,
        device=device,
        dtype=dtype,
        quantize=quantize,
        precision=precision,
        kv_cache_dtype=kv_cache_dtype,
        kv_cache_bytes=kv_cache_bytes,
        revision=revision,
        speculate=speculate,
        _expects_text=True,
    )
    options = Options(max_new_tokens=max_new_tokens, repetition_penalty=repetition_penalty, lora=lora)
    options |= Options(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed)
    opening = [] if system is None else [{"role": "system", "content": system}]
    llm.stream([*opening, {"role": "user", "content": "?"}], **options)  # refuses a bad option before anything is typed
    messages = opening
    for line in _lines():
        messages = opening if line == "/clear" else _take_turn(llm, messages, line, options)


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and a history)
        print(_HELP, file=sys.stderr)
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except KeyboardInterrupt:  # drops what was typed, as in a shell
            print()
            continue
        except EOFError:
            return
        except UnicodeError as error:
            raise AtbError(f"standard input: {error}") from None
        if line == "/exit":
            return
        if line:
            yield line


def _take_turn(llm: LLM, messages: list[dict[str, str]], line: str, options: Options) -> list[dict[str, str]]:
    """Gives the conversation, with as much of the answer as was shown. A turn that fails is left out."""
    asked, answer = [*messages, {"role": "user", "content": line}], ""
    try:
        with suppress(KeyboardInterrupt):
            request = llm._streamed(asked, options)
            with closing(llm._pieces(request)) as pieces:
                for piece in pieces:
                    answer += piece
                    print(printable(piece), end="", flush=True)
            if request.finish_reason == "length":
                print(" [cut short by the limit on tokens]", end="", file=sys.stderr)
    except AtbError as error:
        print(f"atb: {printable(str(error))}", file=sys.stderr)
        return messages
    print(flush=True)
    return [*asked, {"role": "assistant", "content": answer}]
