"""The options that name a model, and loading it behind a progress bar."""

from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from atb_py.models.checkpoints.files import find_folder
from atb_py.models.llm import LLM

Model = Annotated[str, typer.Argument(help="A hub name, or a folder of safetensors files.")]
Device = Annotated[str, typer.Option(help="cpu, cuda or npu.")]
Dtype = Annotated[str | None, typer.Option(help="Of the weights and the KV cache. By default the checkpoint's.")]
Quantize = Annotated[str | None, typer.Option(help="int8 quantizes the weights as they load.")]
Precision = Annotated[str, typer.Option(help="fast lets a product round its inputs, and exact never does.")]


def load(model: str, **options: Any) -> LLM:
    folder = find_folder(model)  # first, as a download shows its own progress
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task, read = bar.add_task("Loading", total=None), set()

        def advance(name: str, total: int) -> None:
            read.add(name)
            bar.update(task, completed=len(read), total=total)

        return LLM(folder, _progress=advance, **options)
