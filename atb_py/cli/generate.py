"""`atb generate`."""

import sys
import time
from typing import Annotated

import typer

from atb_py.cli.answering import Lora, NewTokens, Stop, System, Temperature
from atb_py.cli.loading import Device, Dtype, KvCacheDtype, Model, Precision, Quantize, Revision, Speculate
from atb_py.errors import AtbError, expect, printable
from atb_py.models.generation.options import Options
from atb_py.models.llm import LLM
from atb_py.models.text.tokenizer import MAX_CHARACTERS


def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="What to answer or continue; - reads it from standard input.")],
    max_new_tokens: NewTokens = None,
    temperature: Temperature = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    ignore_eos: bool = False,
    chat: Annotated[bool, typer.Option(help="Use the chat template, if the model has one.")] = True,
    system: System = None,
    device: Device = "cpu",
    dtype: Dtype = None,
    quantize: Quantize = None,
    precision: Precision = "fast",
    kv_cache_dtype: KvCacheDtype = None,
    kv_cache_bytes: int | None = None,
    stop: Stop = None,
    json_schema: Annotated[str | None, typer.Option(help="The text of a schema that the answer must fit.")] = None,
    regex: Annotated[str | None, typer.Option(help="A regular expression that the answer must match.")] = None,
    lora: Lora = None,
    speculate: Speculate = None,
    revision: Revision = None,
) -> None:
    """Stream a model's answer to a prompt. The speed goes to standard error."""
    expect(chat or system is None, "--system", "the chat template", "--no-chat")
    text = _standard_input() if prompt == "-" else prompt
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
    roles = {"system": system, "user": text}
    messages = [{"role": role, "content": content} for role, content in roles.items() if content is not None]
    templated = system is not None or (chat and llm.tokenizer.chat_template is not None)
    options = Options(max_new_tokens=max_new_tokens, ignore_eos=ignore_eos, stop=stop, lora=lora)
    options |= Options(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    options |= Options(json_schema=json_schema, regex=regex)
    request = llm._streamed(messages if templated else text, options)

    start = time.perf_counter()
    for piece in llm._pieces(request):
        print(printable(piece), end="", flush=True)
    print()
    if count := len(request.result().token_ids):
        rate = f", then {(count - 1) / (time.perf_counter() - request.began):.1f} tokens/s" if count > 1 else ""
        print(f"{count} tokens: the first after {request.began - start:.2f} s{rate}", file=sys.stderr)


def _standard_input() -> str:
    try:
        return sys.stdin.read(MAX_CHARACTERS + 1)  # enough to be refused, if it is too long
    except UnicodeError as error:
        raise AtbError(f"standard input: {error}") from None
