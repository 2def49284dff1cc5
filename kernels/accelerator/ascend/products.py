"""Dense, quantized and grouped products."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atb_py.kernels.accelerator.ascend.library import HALVES, Enqueuing, torch_npu
from atb_py.kernels.accelerator.ascend.weights import MAX_SIDE, fits, quantized_operands
from atb_py.kernels.accelerator.products import activate
from atb_py.kernels.lowering import Lowering
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.view import View, is_unit

_FIELDS = ("x", "weight", "scales", "decoding", "bias", "out", "depth", "matrices", "activation", "gated", "fast")
_PIECE = 32768  # columns of a quantized product that has too many, such as a head's


def lower_linear(emit: Lowering, tiling: Any) -> bool:
    """It takes every product of a weight that `weights.py` has packed, as nothing else could read that."""
    x, weight, out = tiling.x, tiling.weight, tiling.out
    if not (_takes_dtypes(tiling) and (_takes_grouped if tiling.experts else _takes_dense)(tiling)):
        return False
    y = emit.temporary(TensorSpec((*x.shape[:2], weight.shape[1]), x.dtype)) if tiling.activation else out
    (_emit_grouped if tiling.experts else _emit_dense)(emit, tiling, y)
    if tiling.activation:
        activate(emit, tiling, y, out)
    return True


def _takes_dtypes(tiling: Any) -> bool:
    x, weight, scales = tiling.x, tiling.weight, tiling.scales
    takes_weight = (
        weight.dtype in (DType.INT8, DType.INT32) and scales.dtype == x.dtype in HALVES
        if scales
        else weight.dtype in FLOATS
    )
    return takes_weight and all(spec.dtype in FLOATS for spec in (x, tiling.bias, tiling.out) if spec)


def _takes_dense(tiling: Any) -> bool:
    known = tiling.sets_only(_FIELDS if tiling.activation else (*_FIELDS, "residual"))
    one_matrix = is_unit(tiling.x.shape[0]) and is_unit(tiling.weight.shape[0])
    return known and one_matrix and (not tiling.scales or fits(tiling.weight))


def _takes_grouped(tiling: Any) -> bool:
    """The operator rounds its result to x's dtype. To go on from that would break the contract of an exact graph."""
    x, weight = tiling.x, tiling.weight
    goes_on = tiling.activation or tiling.bias or tiling.out.dtype != x.dtype
    if goes_on and x.dtype in HALVES and not (tiling.fast or tiling.scales):
        return False
    known = tiling.sets_only((*_FIELDS, "experts")) and (tiling.scales or weight.dtype == x.dtype)
    return bool(known and weight.is_dense and fits(weight) and x.numel and tiling.out.numel)


def _emit_dense(emit: Lowering, tiling: Any, out: View) -> None:
    weights = quantized_operands(tiling) if tiling.scales else [tiling.weight]
    views = (tiling.x, *weights, tiling.bias, tiling.residual, out)
    operands = (view and view.strided(view.shape[1:], view.strides[1:]) for view in views)
    if tiling.scales:
        emit.call("npu: quantized matmul", _Quantized(tiling.decoding.factors.scales.span), *operands)
    else:
        emit.call("torch: matmul", _Dense(tiling.fast), *operands)


@dataclass(frozen=True)
class _Dense(Enqueuing):
    """What is added afterwards may cancel the product. Unless that is fast, it must not be rounded first."""

    fast: bool

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor) -> None:
        if residual is not None or any(t is not None and t.dtype != out.dtype for t in (x, weight, bias)):
            y = x @ weight.t() if self.fast and x.dtype == weight.dtype else x.float() @ weight.float().t()
            out.copy_(sum((t for t in (bias, residual) if t is not None), y.float()))
        elif bias is None:
            torch.mm(x, weight.t(), out=out)
        else:
            torch.addmm(bias, x, weight.t(), out=out)


@dataclass(frozen=True)
class _Quantized(Enqueuing):
    span: int

    def __call__(self, *tensors: Any) -> None:
        x, weight, scales, offsets, bias, residual, out = tensors
        if not len(x):
            return
        x, columns, group = x.contiguous(), out.shape[1], self.span if len(scales) > 1 else 0
        bias = None if bias is None else bias.to(torch.float16 if x.dtype == torch.float16 else torch.float32)
        step = columns if columns <= MAX_SIDE else _PIECE
        for part in (slice(first, first + step) for first in range(0, columns, step)):
            operands = (None if matrix is None else matrix[:, part] for matrix in (weight, scales, offsets))
            shift = None if bias is None else bias[part].contiguous()
            y = torch_npu().npu_weight_quant_batchmatmul(x, *operands, bias=shift, antiquant_group_size=group)
            out[:, part] = y if residual is None else y + residual[:, part]


def _emit_grouped(emit: Lowering, tiling: Any, out: View) -> None:
    groups = emit.once(_emit_groups, tiling.experts, int(tiling.weight.shape[0]))
    weights = quantized_operands(tiling) if tiling.scales else (tiling.weight.permute(0, 2, 1), None, None)
    emit.call("npu: grouped_matmul", _Grouped(), tiling.x, *weights, tiling.bias, *groups, out)


def _emit_groups(emit: Lowering, experts: View, count: int) -> list[View]:
    rows = TensorSpec((experts.numel,), DType.INT64)
    specs = [rows, rows, rows, TensorSpec((experts.numel, 1), DType.BOOL), TensorSpec((count,), DType.INT64)]
    results = [emit.temporary(spec) for spec in specs]
    emit.call("torch: sort by expert", _Groups(), experts, *results)
    return results


@dataclass(frozen=True)
class _Groups(Enqueuing):
    """The groups must cover all rows, so a choice of no expert goes with the nearest, and is cleared afterwards."""

    def __call__(self, experts: Tensor, *results: Tensor) -> None:
        ids, order, places, exists, ends = results
        chosen = experts.long().flatten()
        ids.copy_(chosen.clamp(0, len(ends) - 1))
        exists.copy_((ids == chosen)[:, None])
        order.copy_(ids.float().argsort())  # integers would be sorted on the device's slow CPU
        places.scatter_(0, order, torch.arange(len(order), device=order.device))
        ends.copy_((ids[:, None] <= torch.arange(len(ends), device=ends.device)).sum(0))


@dataclass(frozen=True)
class _Grouped(Enqueuing):
    def __call__(self, *tensors: Any) -> None:
        x, weight, scales, offsets, bias, ids, order, places, exists, ends, out = tensors
        shared = x.stride(1) == 0  # a token's one row serves all of its choices
        rows = x[:, 0].index_select(0, order // x.shape[1]) if shared else x.flatten(0, 1).index_select(0, order)
        factors = {}
        if scales is not None:  # with one group, they have no axis for that
            offsets = torch.zeros_like(scales) if offsets is None else offsets
            factors = {"antiquant_scale": [scales.squeeze(1)], "antiquant_offset": [offsets.squeeze(1)]}
        [y] = torch_npu().npu_grouped_matmul(
            [rows], [weight], group_list=ends, split_item=2, group_type=0, group_list_type=0, **factors
        )
        y = y.index_select(0, places)
        y = y if bias is None else y.float() + bias.index_select(0, ids)
        out.copy_(torch.where(exists, y, 0).view(out.shape))
