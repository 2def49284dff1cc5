"""The options that shape an answer."""

from typing import Annotated

import typer

Lora = Annotated[str | None, typer.Option(help="A LoRA adapter, as PEFT saves it.")]
NewTokens = Annotated[int | None, typer.Option(help="By default 256.")]
Temperature = Annotated[float | None, typer.Option(help="Greedy, unless a sampling option is given.")]
Stop = Annotated[list[str] | None, typer.Option(help="End the answer before this text. May be given several times.")]
System = Annotated[str | None, typer.Option(help="A system message for the chat template.")]
