"""RmsNorm, SwiGLU and element-wise chains."""

import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atb_py.kernels.accelerator.ascend.library import Enqueuing, torch_npu
from atb_py.kernels.formulas import evaluate
from atb_py.kernels.lowering import Lowering
from atb_py.tiling.base.heads import NormKind
from atb_py.tiling.base.spec import FLOATS
from atb_py.tiling.elementwise.elementwise import Instruction
from atb_py.tiling.elementwise.swiglu import SwigluTiling
from atb_py.tiling.norms.norm import NormTiling

_NORM_FIELDS = ("x", "residual", "gamma", "out", "summed", "kind", "eps", "gamma_offset")


def lower_norm(emit: Lowering, tiling: NormTiling) -> bool:
    if not (tiling.sets_only(_NORM_FIELDS) and tiling.kind == NormKind.RMS and tiling.x.numel):
        return False
    operands = (getattr(tiling, name) for name in _NORM_FIELDS[:5])
    emit.call("npu: rms_norm", _RmsNorm(tiling.eps, tiling.gamma_offset), *operands)
    return True


@dataclass(frozen=True)
class _RmsNorm(Enqueuing):
    eps: float
    gamma_offset: float

    def __call__(
        self, x: Tensor, residual: Tensor | None, gamma: Tensor | None, out: Tensor, summed: Tensor | None
    ) -> None:
        if gamma is None:  # as is a norm that was spelled out, until its weight has been fused into it
            gamma = x.new_ones(x.shape[-1])
        elif self.gamma_offset:
            gamma = gamma.float() + self.gamma_offset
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


def lower_elementwise(emit: Lowering, tiling: Any) -> bool:
    """Without Triton a chain is still one launch, so that it rounds once, and can be a product's activation."""
    if importlib.util.find_spec("triton") or not tiling.sets_only(("out", "inputs", "program", "integers")):
        return False
    emit.call("torch: elementwise", _Chain(tiling.program, tiling.integers), tiling.out, *tiling.inputs)
    return True


@dataclass(frozen=True)
class _Chain(Enqueuing):
    program: tuple[Instruction, ...]
    integers: bool

    def __call__(self, out: Tensor, *inputs: Tensor) -> None:
        out.copy_(evaluate(self.program, inputs, integers=self.integers))


def _common_dtype(first: Tensor, *others: Tensor | None) -> torch.dtype:
    """An operator takes and gives one dtype. Where ours differ, only fp32 rounds none of them."""
    return first.dtype if all(x is None or x.dtype == first.dtype for x in others) else torch.float32
