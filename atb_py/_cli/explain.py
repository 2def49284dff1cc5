"""`atb explain`."""

from typing import Annotated

import typer

from atb_py._cli.loading import Device, Dtype, Model, Quantize, load


def explain(
    model: Model,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens in the step: 1 for decode, more for prefill.")] = 1,
    device: Device = "cpu",
    dtype: Dtype = None,
    quantize: Quantize = None,
) -> None:
    """Show a model's step as it is planned: what fused, the launches and the memory."""
    llm = load(model, device=device, dtype=dtype, quantize=quantize)
    llm._check_room(tokens, 0)
    print(llm.decoder.step.explain(llm._example_batch(tokens), llm._pool.memory))
