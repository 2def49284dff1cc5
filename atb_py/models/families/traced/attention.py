"""Our side of transformers' interfaces for attention and for its masks."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from atb_py.errors import AtbError
from atb_py.graphs.tracing.dispatch import paused
from atb_py.models.families.step import LayerSpec
from atb_py.models.families.traced import latent
from atb_py.models.families.traced.run import current_run

# Models hand all of their keywords on. The mask, and not `sliding_window`, is what eager attention goes by.
_IDLE = {"sliding_window", "position_ids", "cache_position", "use_cache", "return_dict", "is_causal", "logits_to_keep"}
OWN_ATTENTION = "it computes its attention itself, and not through transformers' attention interface"
_FAR = 1 << 17  # a position at which any pattern of a mask has shown itself


class Mask:
    """It is no tensor, so a model that would compute with it fails, and is refused."""

    def __init__(self, window: int | None, is_causal: bool) -> None:
        self.window, self.is_causal = window, is_causal

    def to(self, _dtype: torch.dtype) -> Self:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(OWN_ATTENTION)

    def __radd__(self, scores: Tensor) -> NoReturn:
        raise AtbError(OWN_ATTENTION)

    __getitem__ = __radd__


def mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    """Tries the model's rule, which may be any function of the two positions. Some make masks that no layer uses."""

    def is_causal_at(position: int) -> bool:
        zero, query, keys = torch.tensor(0), torch.tensor(position), torch.arange(max(position - _FAR, 0), position + 2)
        wanted = (keys <= query) & (query - keys < (local_size or position + 1))
        return bool((mask_function(zero, zero, query, keys) == wanted).all())

    with paused(), torch.device("cpu"):
        return Mask(local_size, all(map(is_causal_at, (1, (local_size or 0) + 1, _FAR))))


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From [T, heads, 1, width] to [T, 1, heads, width]."""
    for name, given in others.items():
        if name not in _IDLE and (isinstance(given, Tensor) or given):
            raise AtbError(f"its attention takes {name}")
    if not isinstance(attention_mask, Mask) or not attention_mask.is_causal:
        raise AtbError("its mask is neither causal nor a sliding window")
    if query.shape[2] != 1:
        raise AtbError("its attention has several queries for a token")
    run, window = current_run.get(), attention_mask.window
    entry = run.cache.entry_of(key, value)
    q, k, v = (x.flatten(1, 2) for x in (query, key, value))
    scoring: dict[str, Any] = {"scale": q.shape[2] ** -0.5 if scaling is None else float(scaling)}
    optional = {"soft_cap": softcap, "sinks": s_aux, "slopes": alibi_slopes}
    scoring |= {name: given for name, given in optional.items() if given is not None}
    if latent.is_absorbed(module):
        entry.stored = latent.store(k, v, window)
        return latent.attend(module, q, entry.stored, window, **scoring).unsqueeze(1), None
    if not entry.stored:
        memory = run.keep(LayerSpec(((k.shape[1], k.shape[2]), (v.shape[1], v.shape[2])), window=window))
        entry.stored, entry.window = run.step.store(memory, k, v, window), window
    elif entry.window == window:
        run.keep(LayerSpec())
    else:
        raise AtbError("layers with different windows share their keys and values")
    keys, values = entry.stored
    return run.step.attend(q, keys, values, window, **scoring).unsqueeze(1), None
