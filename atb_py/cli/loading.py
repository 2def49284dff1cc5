"""The options that name a model, and say how it is loaded."""

from typing import Annotated

import typer

Model = Annotated[
    str, typer.Argument(help="A hub name, a folder of safetensors files, a GGUF file, or owner/repo:Q4_K_M.")
]
Device = Annotated[str, typer.Option(help="cpu, cuda or npu.")]
Dtype = Annotated[str | None, typer.Option(help="Of the weights and the KV cache. By default the checkpoint's.")]
KvCacheDtype = Annotated[str | None, typer.Option(help="int8 about halves a 16-bit KV cache, on CPU.")]
Quantize = Annotated[str | None, typer.Option(help="int8 or int4 quantizes the weights as they load.")]
Precision = Annotated[str, typer.Option(help="fast lets a product round its inputs, and exact never does.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a hub model.")]
Speculate = Annotated[
    str | None, typer.Option(help="lookup drafts from the context; a smaller model drafts with that.")
]
