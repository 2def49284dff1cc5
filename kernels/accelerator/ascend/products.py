"""Dense, quantized and grouped products, and the layouts that their weights are held in."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from atb_py.kernels.accelerator.ascend.library import HALVES, Enqueuing, torch_npu
from atb_py.kernels.accelerator.products import activate
from atb_py.kernels.accelerator.quantizing import int8_rows, to_int4
from atb_py.kernels.lowering import Lowering
from atb_py.kernels.packing import Derived, Packing, Wishes
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.view import View, is_unit
from atb_py.tiling.formats import GROUP, Format

_FIELDS = ("x", "weight", "scales", "bias", "out", "depth", "matrices", "activation", "gated", "fast")
_ND, _NZ = 2, 29  # CANN's numbers for plain rows, and for the fractals of 16 by 16 that its cubes read
_FRACTAL = 16
_MAX_SIDE, _MAX_GROUPS = 65535, 1024
_SLICE = 1024  # rows that are quantized at a time, so that a weight is never whole in fp32
_PIECE = 32768  # columns of a quantized product that has too many, such as a head's


def packing(weight: TensorSpec, x: DType, wishes: Wishes, device: torch.device) -> Packing | None:
    """Outside its own graph compiler, torch_npu takes NZ only for a dense product of floats."""
    if x not in HALVES:
        return None
    if wishes.bits and _fits(weight):
        depth = weight.shape[-1]
        if max(wishes.bits, wishes.least_bits) == 4 and weight.rank == 2 and depth % GROUP == 0 and depth > GROUP:
            return _int4_rows(weight, x, device)
        return int8_rows(weight, x)
    if wishes.bits or weight.dtype != x:
        return None
    if weight.rank != 2:  # as they are; a product learns only from a packing that it may round more
        return Packing(Format.NONE, Derived("rows", weight, Tensor.detach, Tensor.detach)) if wishes.fast else None
    if any(size % _FRACTAL for size in weight.shape):
        return None
    return Packing(Format.NONE, Derived("NZ", weight, partial(_cast, _NZ, device), partial(_cast, _ND, device), True))


def _fits(weight: TensorSpec) -> bool:
    return weight.shape[-1] <= _MAX_SIDE and (weight.rank == 2 or weight.shape[0] <= _MAX_GROUPS)


def _int4_rows(weight: TensorSpec, x: DType, device: torch.device) -> Packing:
    """Eight numbers lie in an int32, in an order that only torch_npu knows."""

    def slices(values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        return (to_int4(part.to(device), TORCH_DTYPES[x]) for part in values.split(_SLICE))

    def words(values: Tensor) -> Tensor:
        return torch.cat([torch_npu().npu_convert_weight_to_int4pack(numbers.int()) for numbers, _ in slices(values)])

    def scales(values: Tensor) -> Tensor:
        return torch.cat([part for _, part in slices(values)])

    rows, depth = weight.shape
    return Packing(
        Format.NONE,
        Derived(("int4 words", x), TensorSpec((rows, depth // 8), DType.INT32), words),
        Derived(("int4 scales", x), TensorSpec((rows, depth // GROUP), x), scales),
    )


def _cast(layout: int, device: torch.device, weight: Tensor) -> Tensor:
    with _internal_formats():
        cast: Tensor = torch_npu().npu_format_cast(weight.to(device).contiguous(), layout)
    return cast


@contextmanager
def _internal_formats() -> Iterator[None]:
    """Without them the cast does nothing. They would change how the rest of the process runs, so they are put back."""
    config, before = torch_npu().npu.config, torch_npu()._C._npu_getOption("ALLOW_INTERNAL_FORMAT")
    config.allow_internal_format = True
    try:
        yield
    finally:
        config.allow_internal_format = before == b"enable"


def lower_linear(emit: Lowering, tiling: Any) -> bool:
    """It takes every product of a weight that `packing` has packed, as nothing else could read that."""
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
    return known and one_matrix and (not tiling.scales or _fits(tiling.weight))


def _takes_grouped(tiling: Any) -> bool:
    """The operator rounds its result to x's dtype. To go on from that would break the contract of an exact graph."""
    x, weight = tiling.x, tiling.weight
    goes_on = tiling.activation or tiling.bias or tiling.out.dtype != x.dtype
    if goes_on and x.dtype in HALVES and not (tiling.fast or tiling.scales):
        return False
    known = tiling.sets_only((*_FIELDS, "experts")) and (tiling.scales or weight.dtype == x.dtype)
    return bool(known and weight.is_dense and _fits(weight) and x.numel and tiling.out.numel)


def _emit_dense(emit: Lowering, tiling: Any, out: View) -> None:
    views = (tiling.x, tiling.weight, tiling.scales, tiling.bias, tiling.residual, out)
    operands = (view and view.strided(view.shape[1:], view.strides[1:]) for view in views)
    emit.call("npu: quantized matmul" if tiling.scales else "torch: matmul", _Dense(), *operands)


@dataclass(frozen=True)
class _Dense(Enqueuing):
    def __call__(self, *tensors: Any) -> None:
        x, weight, scales, bias, residual, out = tensors
        if scales is None:
            self._of_floats(x, weight, bias, residual, out)
        elif len(x):
            self._of_integers(*tensors)

    def _of_integers(self, *tensors: Any) -> None:
        x, weight, scales, bias, residual, out = tensors
        group = GROUP if weight.dtype == torch.int32 else 0
        x, step = x.contiguous(), len(weight) if len(weight) <= _MAX_SIDE else _PIECE
        bias = None if bias is None else bias.to(torch.float16 if x.dtype == torch.float16 else torch.float32)
        for first in range(0, len(weight), step):
            part = slice(first, first + step)
            shift = None if bias is None else bias[part].contiguous()
            y = torch_npu().npu_weight_quant_batchmatmul(
                x, weight[part].t(), scales[part].t(), bias=shift, antiquant_group_size=group
            )
            out[:, part] = y if residual is None else y + residual[:, part]

    def _of_floats(self, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor) -> None:
        """What is added afterwards may cancel the product, which therefore must not be rounded first."""
        if residual is not None or any(t is not None and t.dtype != out.dtype for t in (x, weight, bias)):
            out.copy_(sum((t for t in (bias, residual) if t is not None), x.float() @ weight.float().t()))
        elif bias is None:
            torch.mm(x, weight.t(), out=out)
        else:
            torch.addmm(bias, x, weight.t(), out=out)


def _emit_grouped(emit: Lowering, tiling: Any, out: View) -> None:
    groups = emit.once(_emit_groups, tiling.experts, int(tiling.weight.shape[0]))
    emit.call("npu: grouped_matmul", _Grouped(), tiling.x, tiling.weight, tiling.scales, tiling.bias, *groups, out)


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
        x, weight, scales, bias, ids, order, places, exists, ends, out = tensors
        shared = x.stride(1) == 0  # a token's one row serves all of its choices
        rows = x[:, 0].index_select(0, order // x.shape[1]) if shared else x.flatten(0, 1).index_select(0, order)
        factors = (
            {} if scales is None else {"antiquant_scale": [scales], "antiquant_offset": [torch.zeros_like(scales)]}
        )
        [y] = torch_npu().npu_grouped_matmul(
            [rows], [weight.mT], group_list=ends, split_item=2, group_type=0, group_list_type=0, **factors
        )
        y = y.index_select(0, places)
        y = y if bias is None else y.float() + bias.index_select(0, ids)
        out.copy_(torch.where(exists, y, 0).view(out.shape))
