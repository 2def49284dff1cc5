"""Each block of a diffusers transformer runs as one graph: its modulation, its attention and its feed-forward part."""

from typing import Any

import torch

from atb_py.errors import AtbError, expect
from atb_py.integrations.diffusers import processors
from atb_py.integrations.graphed import GraphedForward, graph_forward, restore_forwards
from atb_py.kernels.devices import backend_for


class _BlockForward(GraphedForward):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Where the products are a library's, a graph would double the weights for little, and defeat offloading."""
        first = next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)), None)
        if torch.compiler.is_compiling() or first is None or not _has_own_products(first.device):
            return self.__wrapped__(*args, **kwargs)
        return super().__call__(*args, **kwargs)


def _has_own_products(device: torch.device) -> bool:
    try:
        return backend_for(device).own_products
    except AtbError:
        return False


def _blocks(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The outermost ones, but for those whose forward a cache or an offloading hook has replaced."""
    if type(model).__name__.endswith("TransformerBlock") or type(model).__name__ == "CogVideoXBlock":
        return [] if "forward" in vars(model) else [model]
    return [block for child in model.children() for block in _blocks(child)]


def accelerate(model: torch.nn.Module) -> None:
    restore(model)
    warned: set[str] = set()
    blocks, swapped = _blocks(model), processors.install(model, warned)
    wanted = (
        "transformer blocks, or the stock attention processors of Flux, SD3, HunyuanVideo, Qwen-Image, CogVideoX or Wan"
    )
    expect(blocks or swapped, "accelerate: model", wanted, f"a {type(model).__name__} with none")
    for block in blocks:
        graph_forward(block, _BlockForward(block, warned))


def restore(model: torch.nn.Module) -> None:
    restore_forwards(model)
    processors.restore(model)
