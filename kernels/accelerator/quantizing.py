"""Quantized weights, as an accelerator holds them. They go by slices, so that a large weight is never whole in fp32."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from atb_py.kernels.coded import Coded, Coding
from atb_py.kernels.coded_formats import Target, targets
from atb_py.kernels.packing import Derived, Packing
from atb_py.kernels.schedule import TORCH_DTYPES, tensor_at
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.factors import Decoding, Factor, Factors
from atb_py.tiling.formats import GROUP, Format
from atb_py.tiling.linear.weight_fields import CODES, planes

_ROWS = 1024
_LARGEST = 127
_BY_GROUP = Decoding(Factors(Factor(DType.FLOAT16, GROUP)))

# From a weight and some of its rows: their codes, and then each of their factors or None.
_Reader = Callable[[Any, slice], Sequence[Any]]


def int8_rows(weight: TensorSpec, x: DType) -> Packing:
    """Ascend wants the scales in the dtype of the activations."""
    dtype = TORCH_DTYPES[x]
    rows = Derived(("int8 rows", dtype), TensorSpec(weight.shape, DType.INT8), partial(to_int8, dtype=dtype))
    scales = Derived(("scales", dtype), TensorSpec(weight.shape[:-1], x), partial(row_scales, dtype=dtype))
    return Packing(Format.NONE, rows, scales)


def row_scales(weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """One for each row, which is an output column."""
    return (torch.maximum(weight.amax(-1), -weight.amin(-1)).float() / _LARGEST).to(dtype)


def to_int8(weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Under `row_scales` in that dtype."""
    parts = weight.flatten(0, -2).split(_ROWS)
    return torch.cat([_rounded(part, row_scales(part, dtype)) for part in parts]).view(weight.shape)


def _rounded(values: Tensor, scales: Tensor, lowest: int = -_LARGEST, highest: int = _LARGEST) -> Tensor:
    ratios = values / scales.float()[..., None]
    return ratios.nan_to_num_(0).round_().clamp_(lowest, highest).to(torch.int8)


def to_int4(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Numbers from -8 to 7, and a scale in that dtype for each group."""
    return _by_groups(rows, dtype, 4)


def _by_groups(rows: Tensor, dtype: torch.dtype, bits: int) -> tuple[Tensor, Tensor]:
    """As on CPU, a group's extreme gets the lowest number."""
    groups, lowest = pad(rows.float(), (0, -rows.shape[1] % GROUP)).unflatten(1, (-1, GROUP)), -(1 << bits - 1)
    scales = (groups.gather(2, groups.abs().argmax(2, keepdim=True))[..., 0] / lowest).to(dtype)
    return _rounded(groups, scales, lowest, -lowest - 1).flatten(1), scales


def grouped_rows(weight: TensorSpec, bits: int, device: torch.device) -> Packing:
    """In 4 or 8 bits, with a scale for each group."""

    def read(values: Tensor, rows: slice) -> list[Tensor | None]:
        numbers, scales = _by_groups(values[rows].to(device), torch.float16, bits)
        return [numbers + 8 if bits == 4 else numbers, scales, None, None, None]

    target = Target(Format.CODES4 if bits == 4 else Format.CODES8, _BY_GROUP)
    return _packing(f"{bits}-bit groups", weight, target, device, lambda values: values.flatten(0, -2), read)


def coded_rows(weight: TensorSpec, coding: Coding, device: torch.device) -> Packing | None:
    """A file's codes and factors as they are, in 4 bits or else in 8."""
    target = next((target for target in targets(coding, weight.shape[-1]) if target.format in CODES), None)

    def flattened(coded: Coded) -> Coded:
        return coded.check("weight").map_rows(lambda tensor: tensor.flatten(0, -2))

    def read(coded: Coded, rows: slice) -> list[Tensor | None]:
        part = coded.map_rows(lambda tensor: tensor[rows].to(device))
        return [part.codes(), *part.factors]

    return _packing("coded rows", weight, target, device, flattened, read) if target else None


def _packing(
    key: str, weight: TensorSpec, target: Target, device: torch.device, flattened: Callable[[Any], Any], read: _Reader
) -> Packing:
    count = math.prod(weight.shape[:-1])
    places = planes(count, weight.shape[-1], target.format, target.decoding)
    spec = TensorSpec((max(start + plane.nbytes for plane, start in filter(None, places)),), DType.UINT8)

    def compute(source: Any) -> Tensor:
        source, data = flattened(source), torch.zeros(spec.shape, dtype=torch.uint8, device=device)
        for rows in (slice(first, first + _ROWS) for first in range(0, count, _ROWS)):
            codes, *factors = read(source, rows)
            for place, part in zip(places, (_as_bytes(codes, target), *factors), strict=True):
                if place:
                    tensor_at(data, place[1], place[0])[rows] = part
        return data

    return Packing(target.format, Derived(key, spec, compute), decoding=target.decoding)


def _as_bytes(codes: Tensor, target: Target) -> Tensor:
    codes = pad(codes.to(torch.uint8), (0, -codes.shape[1] % GROUP))
    data = codes[:, ::2] | codes[:, 1::2] << 4 if target.format.bits == 4 else codes ^ (target.flip & 0xFF)
    return data.view(torch.int8)
