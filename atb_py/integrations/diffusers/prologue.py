"""From an attention module's projections to the Q, K and V that attention takes, in one NormRopeConcat."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from diffusers.models.normalization import RMSNorm
from torch import Tensor

from atb_py import norm_rope_concat

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class UnservedError(Exception):
    """Says what the call has that we do not serve."""


class _Norm(NamedTuple):
    kind: str = "none"
    eps: float | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


def _norm(module: Any, head_size: int) -> _Norm:
    if module is None:
        return _Norm()
    if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
        raise UnservedError("a norm with hooks")
    layer = type(module) is torch.nn.LayerNorm
    if not layer and type(module) not in (torch.nn.RMSNorm, RMSNorm):
        raise UnservedError(f"the norm {type(module).__name__}")
    weight, bias = module.weight, getattr(module, "bias", None)
    if (bias is not None) != (layer and weight is not None) or module.eps is None:
        raise UnservedError(f"the norm {module}")
    [width] = module.dim if type(module) is RMSNorm else module.normalized_shape
    kind = ("layer_norm" if layer else "rms_norm") + ("" if weight is None else "_affine")
    return _Norm(kind + ("" if width == head_size else "_across_heads"), module.eps, weight, bias)


def prepare(
    attn: Any,
    main: Sequence[Tensor],
    text: Sequence[Tensor] = (),
    *,
    text_first: bool = False,
    tables: Sequence[Tensor] | None = None,
    rotated: int = 0,
) -> tuple[Tensor, ...]:
    """Takes each stream's projections [B, S, N*D], and gives [B, N, S+E, D].

    The tables are cos and sin, with a row for each of the first `rotated` tokens of the joined sequence.
    """
    streams = [x.unflatten(-1, (attn.heads, -1)) for x in (*main, *text)]
    if any(x.dtype not in _FLOATS for x in streams):
        raise UnservedError(str(streams[0].dtype))
    size = streams[0].shape[-1]
    modules = [attn.norm_q, attn.norm_k, *((attn.norm_added_q, attn.norm_added_k) if text else (None, None))]
    norms = [_norm(module, size) for module in modules]
    epsilons = [norm.eps for norm in norms if norm.eps is not None] or [0.0]
    if norms[0].kind != norms[1].kind or norms[2].kind != norms[3].kind or min(epsilons) != max(epsilons):
        raise UnservedError("queries and keys with different norms")
    if tables is not None and any(table.shape != (rotated, size) for table in tables):
        raise UnservedError(f"rope tables other than [{rotated}, {size}]")
    cos, sin = (None, None) if tables is None else (t.to(streams[0].device, torch.float32) for t in tables)
    tensors: list[Any] = [*streams, *[None] * (6 - len(streams))]
    tensors += [parameter for norm in norms for parameter in (norm.weight, norm.bias)]
    tensors += [sin, cos]
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        raise UnservedError("gradients (call the model under torch.no_grad())")
    return norm_rope_concat(
        *tensors,
        norm_type=norms[0].kind,
        norm_added_type=norms[2].kind,
        rope_type="none" if tables is None else "interleave",
        concat_order="after_encoder" if text_first else "before_encoder",
        eps=epsilons[0],
    )
