"""Rope, with the QK-norm before it and the cache write after it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atb_py.kernels.accelerator.ascend import caching
from atb_py.kernels.accelerator.ascend.library import Enqueuing, torch_npu
from atb_py.kernels.lowering import Lowering
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import can_equate

_INPUTS = ("q", "k", "q_gamma", "k_gamma", "cos", "sin")
_FIELDS = (*_INPUTS, "q_out", "k_out", "v", "key_cache", "value_cache", "slots", "rotary_chunk", "eps")
_WIDTHS = (64, 128)


def lower_rope(emit: Lowering, tiling: Any) -> bool:
    q, k, (rows, width) = tiling.q, tiling.k, tiling.cos.shape
    by_halves = width in _WIDTHS and 2 * tiling.rotary_chunk == width and can_equate(rows, q.shape[0])
    if not (tiling.sets_only(_FIELDS) and by_halves and q.numel and (not k or k.numel) and caching.can_write(tiling)):
        return False
    k_out = k and (tiling.k_out or emit.temporary(TensorSpec(k.shape, tiling.key_cache.dtype)))
    emit.call("npu: rope", _Rope(tiling.eps), *(getattr(tiling, name) for name in _INPUTS), tiling.q_out, k_out)
    for heads, cache in ((k_out, tiling.key_cache), (tiling.v, tiling.value_cache)):
        if cache:
            caching.write(emit, heads, cache, tiling.slots)
    return True


@dataclass(frozen=True)
class _Rope(Enqueuing):
    """The operator takes one dtype, and works in place. So it gets copies in fp32, and the tables are not rounded."""

    eps: float

    def __call__(self, *tensors: Any) -> None:
        q, k, q_gamma, k_gamma, cos, sin, *outputs = tensors
        k = q[:, :1] if k is None else k  # the operator cannot do without
        heads, width = (self._normed(q, q_gamma), self._normed(k, k_gamma)), cos.shape[1]
        q, k = (x[None, :, :, :width].contiguous() for x in heads)
        cos, sin = (table.float().contiguous()[None, :, None] for table in (cos, sin))
        for x, rotated, out in zip(heads, torch_npu().npu_apply_rotary_pos_emb(q, k, cos, sin), outputs, strict=True):
            if out is not None:
                out.copy_(rotated[0] if width == x.shape[2] else torch.cat([rotated[0], x[:, :, width:]], 2))

    def _normed(self, x: Tensor, gamma: Tensor | None) -> Tensor:
        x = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        return x if gamma is None else torch_npu().npu_rms_norm(x, gamma.float(), self.eps)[0]
