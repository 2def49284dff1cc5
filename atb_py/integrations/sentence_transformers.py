"""A model of sentence-transformers runs as one graph, from its token ids to its pooled embeddings."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from sentence_transformers import SentenceTransformer

from atb_py.integrations.graphed import GraphedForward, graph_forward, restore_forwards

_POOLED = "sentence_embedding"
_only_pooled = ContextVar("only_pooled", default=False)


class _Forward(GraphedForward):
    """The stock forward gives every token's embedding too, which would keep the graph from skipping the padding."""

    def __call__(self, input: Any, **kwargs: Any) -> Any:
        return super().__call__(input, _only_pooled.get(), **kwargs)

    def _stock(self, *args: Any, **kwargs: Any) -> Any:
        features, only_pooled = args
        if not only_pooled:
            return self.__wrapped__(features, **kwargs)
        return {_POOLED: self.__wrapped__(dict(features), **kwargs)[_POOLED]}


class _Encode:
    """Stands in for `encode`, to tell the forward what will be read of its result."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return type(self._model).encode.__get__(self._model)  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = inspect.signature(self.__wrapped__).bind_partial(*args, **kwargs).arguments
        # A hook on the model may read any feature.
        token = _only_pooled.set(named.get("output_value", _POOLED) == _POOLED and not self._model._forward_hooks)
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            _only_pooled.reset(token)


def accelerate(model: Any) -> None:
    restore(model)
    graph_forward(model, _Forward(model, set()))
    if getattr(type(model), "encode", None) is SentenceTransformer.encode and "encode" not in vars(model):
        model.encode = _Encode(model)


def restore(model: Any) -> None:
    restore_forwards(model)
    if isinstance(vars(model).get("encode"), _Encode):
        del model.encode
