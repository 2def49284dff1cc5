"""RmsNorm and SwiGLU."""

from dataclasses import dataclass

import torch
from torch import Tensor

from atb_py.kernels.accelerator.ascend.library import Enqueuing, torch_npu
from atb_py.kernels.lowering import Lowering
from atb_py.tiling.base.heads import NormKind
from atb_py.tiling.base.spec import FLOATS
from atb_py.tiling.elementwise.swiglu import SwigluTiling
from atb_py.tiling.norms.norm import NormTiling

_NORM_FIELDS = ("x", "residual", "gamma", "out", "summed", "kind", "eps", "gamma_offset")


def lower_norm(emit: Lowering, tiling: NormTiling) -> bool:
    if not (tiling.sets_only(_NORM_FIELDS) and tiling.kind == NormKind.RMS and tiling.gamma and tiling.x.numel):
        return False
    operands = (getattr(tiling, name) for name in _NORM_FIELDS[:5])
    emit.call("npu: rms_norm", _RmsNorm(tiling.eps, tiling.gamma_offset), *operands)
    return True


@dataclass(frozen=True)
class _RmsNorm(Enqueuing):
    eps: float
    gamma_offset: float

    def __call__(self, x: Tensor, residual: Tensor | None, gamma: Tensor, out: Tensor, summed: Tensor | None) -> None:
        gamma = gamma.float() + self.gamma_offset if self.gamma_offset else gamma
        dtype = _common_dtype(x, residual, gamma, out)
        x, gamma = x.to(dtype), gamma.to(dtype)
        if residual is None:
            normed, _ = torch_npu().npu_rms_norm(x, gamma, self.eps)
        else:
            normed, _, x = torch_npu().npu_add_rms_norm(x, residual.to(dtype), gamma, self.eps)
        out.copy_(normed)
        if summed is not None:
            summed.copy_(x)


def lower_swiglu(emit: Lowering, tiling: SwigluTiling) -> bool:
    if not (tiling.sets_only(("x", "out")) and tiling.x.dtype in FLOATS and tiling.x.numel):
        return False
    emit.call("npu: swiglu", _Swiglu(), *(getattr(tiling, name) for name in ("x", "out")))
    return True


@dataclass(frozen=True)
class _Swiglu(Enqueuing):
    def __call__(self, x: Tensor, out: Tensor) -> None:
        out.copy_(torch_npu().npu_swiglu(x.to(_common_dtype(x, out))))


def _common_dtype(first: Tensor, *others: Tensor | None) -> torch.dtype:
    """An operator takes and gives one dtype. Where ours differ, only fp32 rounds none of them."""
    return first.dtype if all(x is None or x.dtype == first.dtype for x in others) else torch.float32
