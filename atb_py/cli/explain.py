"""`atb explain`."""

from pathlib import Path
from typing import Annotated

import typer

from atb_py.cli.loading import Device, Dtype, KvCacheDtype, Model, Precision, Quantize
from atb_py.errors import expect
from atb_py.models.generation.kv_pool import blocks_for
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
    # Both modes copy the KV memory, so they get only the blocks in use.
    kv = [[cache[: blocks_for(length)].zero_() for cache in layer] for layer in llm._pool.memory]
    batch, lora = llm._example_batch(length - cached, cached), llm._own_adapter(length - cached)
    if ids:
        llm.decoder.step.debug(batch._replace(token_ids=batch.token_ids.new_tensor(ids)), kv, *lora)
        print("Every node agrees with its reference, and none gives a NaN.")
        return
    explanation = llm.decoder.step.explain(batch, kv, *lora)
    print(explanation)
    if html:
        explanation.save(html)
