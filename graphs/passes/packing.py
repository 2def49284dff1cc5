"""The layout of a packed weight.

A panel holds PANEL rows of the weight, which are output columns, with the reduction as its slow axis. In bf16
and int8, two steps of the reduction lie side by side. For SwiGLU, panels of the gate and of up alternate.
"""

from functools import partial

import torch

from atb_py.graphs.ir.constants import Constant, derive
from atb_py.graphs.passes.quantizing import row_scales, to_int8
from atb_py.tiling.base.panels import PANEL
from atb_py.tiling.base.platform import ceil_div, round_up
from atb_py.tiling.base.spec import DType, TensorSpec

# A type as wide as a pair, so that pairs move whole.
_PAIRS = {torch.bfloat16: torch.int32, torch.int8: torch.int16}


def pack(weight: Constant, *, swiglu: bool = False, int8: bool = False) -> Constant:
    rows, depth = weight.spec.shape
    parts, dtype = 1 + swiglu, DType.INT8 if int8 else weight.spec.dtype
    spec = TensorSpec(_panels_shape(parts, rows, depth), dtype)
    if int8:
        return derive(("int8 panels", parts), [weight], spec, lambda w: _to_panels(parts, to_int8(w)))
    return derive(
        ("panels", parts),
        [weight],
        spec,
        partial(_to_panels, parts),
        partial(_from_panels, parts, rows, depth),
    )


def pack_experts(weights: Constant, *, swiglu: bool = False, int8: bool = False) -> Constant:
    """[experts, rows, depth] as [experts, panels, panel]: each expert's weights stay in one piece."""
    count, rows, depth = weights.spec.shape
    parts, dtype = 1 + swiglu, DType.INT8 if int8 else weights.spec.dtype
    spec = TensorSpec((count, *_panels_shape(parts, rows, depth)), dtype)

    def compute(experts: torch.Tensor) -> torch.Tensor:
        return torch.stack([_to_panels(parts, to_int8(expert) if int8 else expert) for expert in experts])

    def undo(packed: torch.Tensor, source: int) -> torch.Tensor:
        return torch.stack([_from_panels(parts, rows, depth, panels, source) for panels in packed])

    return derive(("expert panels", parts, dtype), [weights], spec, compute, None if int8 else undo)


def _panels_shape(parts: int, rows: int, depth: int) -> tuple[int, int]:
    return parts * ceil_div(rows // parts, PANEL), round_up(depth, 2) * PANEL


def int8_scales(weight: Constant) -> Constant:
    """One for each output column."""
    return derive("int8 scales", [weight], TensorSpec(weight.spec.shape[:-1], DType.FLOAT32), row_scales)


def _to_panels(parts: int, weight: torch.Tensor) -> torch.Tensor:
    split = weight.unflatten(0, (parts, -1))
    padding = (0, split.shape[2] % 2, 0, -split.shape[1] % PANEL)
    padded = torch.nn.functional.pad(split, padding) if any(padding) else split.contiguous()
    padded = padded.clone() if padded.storage_offset() % 2 else padded
    lanes: torch.Tensor = padded.view(_PAIRS.get(weight.dtype, weight.dtype)).unflatten(1, (-1, PANEL))
    return lanes.permute(1, 0, 3, 2).flatten(0, 1).flatten(1).contiguous().view(weight.dtype)


def _from_panels(parts: int, rows: int, depth: int, panels: torch.Tensor, _source: int) -> torch.Tensor:
    lanes: torch.Tensor = (
        panels.view(_PAIRS.get(panels.dtype, panels.dtype)).unflatten(1, (-1, PANEL)).unflatten(0, (-1, parts))
    )
    padded = lanes.permute(1, 0, 3, 2).flatten(1, 2).clone(memory_format=torch.contiguous_format).view(panels.dtype)
    return padded[:, : rows // parts, :depth].flatten(0, 1)
