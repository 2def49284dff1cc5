"""Which way a model of transformers is accelerated: as a decoder with a paged cache, or as a graph of its forward."""

from typing import Any

from atb_py.errors import AtbError
from atb_py.integrations.graphed import GraphedForward, graph_forward, restore_forwards
from atb_py.integrations.transformers import forward


def accelerate(model: Any) -> None:
    restore(model)
    try:
        forward.accelerate(model)
    except AtbError:  # not one of the decoders that we define, or not as they are defined
        warned: set[str] = set()
        graph_forward(model, GraphedForward(model, warned))
        if model.config.is_encoder_decoder:  # `generate` calls the encoder on its own
            graph_forward(encoder := model.get_encoder(), GraphedForward(encoder, warned))


def restore(model: Any) -> None:
    forward.restore(model)
    restore_forwards(model)
