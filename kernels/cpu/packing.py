"""Constant weights become the panels that the CPU's matrix product streams through."""

from functools import partial

import torch

from atb_py.kernels.backend import Backend
from atb_py.kernels.cpu import panels
from atb_py.kernels.packing import Derived, Packing
from atb_py.kernels.quantizing import row_scales
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.tiling.base.spec import DType, Shape, TensorSpec
from atb_py.tiling.factors import Decoding, Factor, Factors
from atb_py.tiling.formats import ESCAPE_BYTES, GROUP, Format, Scales
from atb_py.tiling.linear.compress import CompressTiling
from atb_py.tiling.linear.quantize import QuantizeTiling

_SCALE_FOR_EACH_GROUP = Factors(Factor(DType.FLOAT16, GROUP))


def packing_as(backend: Backend, weight: TensorSpec, format: Format, parts: int) -> Packing:
    shape, depth = panels.by_parts(weight.shape, parts), weight.shape[-1]
    if format.span:
        decoding = Decoding(_SCALE_FOR_EACH_GROUP, _SCALE_FOR_EACH_GROUP.panel_bytes(depth))
        size = format.panel_bytes(depth) + decoding.factor_bytes
        spec = TensorSpec((panels.panel_count(shape) * size,), DType.UINT8)
        quantized = Derived((format, parts), spec, partial(_quantize, backend, format, shape, spec))
        return Packing(format, quantized, decoding=decoding)
    most_escapes = format.steps(depth) * ESCAPE_BYTES * format.has_escapes
    spec = TensorSpec((panels.panel_count(shape) * (format.panel_bytes(depth) + most_escapes),), DType.UINT8)
    floats = format.scales is Scales.NONE

    def compute(values: torch.Tensor) -> torch.Tensor:
        values = values.reshape(shape).to(TORCH_DTYPES[format.dtype] if floats else values.dtype)
        return _compress(backend, values, spec) if format.has_escapes else panels.pack(values, format)

    undo = partial(_unpack, format, shape, weight.shape) if floats and format.dtype == weight.dtype else None
    scales = Derived("int8 scales", TensorSpec(weight.shape[:-1], DType.FLOAT32), row_scales)
    by_column = format.scales is Scales.BY_COLUMN
    return Packing(format, Derived((format, parts), spec, compute, undo), scales if by_column else None)


def _unpack(format: Format, shape: Shape, original: Shape, data: torch.Tensor) -> torch.Tensor:
    return panels.unpack(data, format, shape).reshape(original)


def _quantize(backend: Backend, format: Format, shape: Shape, spec: TensorSpec, weight: torch.Tensor) -> torch.Tensor:
    weight, data = weight.resolve_neg().contiguous().view(shape), backend.empty(spec.shape, torch.uint8)
    tiling = QuantizeTiling(weight=TensorSpec(shape, weight.dtype), out=spec, format=format)
    backend.launch_once(tiling, weight=weight, out=data)
    return data


def _compress(backend: Backend, weight: torch.Tensor, room: TensorSpec) -> torch.Tensor:
    weight = weight.resolve_neg().contiguous()
    data = torch.empty(room.shape, dtype=torch.uint8, device=weight.device)
    backend.launch_once(
        CompressTiling(weight=TensorSpec(weight.shape, weight.dtype), out=room), weight=weight, out=data
    )
    return data[: panels.compressed_size(data, panels.panel_count(tuple(weight.shape)), weight.shape[3])]
