"""`atb explain`."""

from pathlib import Path
from typing import Annotated

import typer

from atb_py.cli.loading import Device, Dtype, KvCacheDtype, Model, Precision, Quantize
from atb_py.errors import expect
from atb_py.models.llm import LLM


def explain(
    model: Model,
    tokens: Annotated[int, typer.Option(min=1, help="New tokens in the step: 1 for decode, more for prefill.")] = 1,
    cached: Annotated[int, typer.Option(min=0, help="Tokens before them, in the KV cache.")] = 0,
    html: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write a page, with times, here.")] = None,
    debug: Annotated[
        str | None, typer.Option(metavar="PROMPT", help="Instead, run this prompt node by node against the references.")
    ] = None,
    device: Device = "cpu",
    dtype: Dtype = None,
    quantize: Quantize = None,
    precision: Precision = "fast",
    kv_cache_dtype: KvCacheDtype = None,
) -> None:
    """Show a model's step as it is planned: what fused, the launches and the memory."""
    alone = (tokens, cached, html, quantize) == (1, 0, None, None)
    expect(debug is None or alone, "--debug", "none of --tokens, --cached, --html and --quantize", "one")
    llm = LLM(model, device=device, dtype=dtype, quantize=quantize, precision=precision, kv_cache_dtype=kv_cache_dtype)
    ids = None if debug is None else llm._prompts.token_ids(debug)
    length = len(ids) if ids else cached + tokens
    llm._check_room(length, 0)
    # Both modes copy the memory, so they get only what the example uses of it.
    kv, (batch, extras) = llm._pool.layout.zeros(length, llm.decoder.device), llm._example(ids or [0] * tokens, cached)
    lora = llm._own_adapter(length - cached)
    if ids:
        llm.decoder.step.debug(batch, kv, *lora, **extras)
        print("Every node agrees with its reference, and none gives a NaN.")
        return
    explanation = llm.decoder.step.explain(batch, kv, *lora, **extras)
    print(explanation)
    if html:
        explanation.save(html)
