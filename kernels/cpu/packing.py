"""Constant weights become the panels that the CPU's matrix product streams through."""

from functools import partial

import torch

from atb_py.kernels.backend import Backend
from atb_py.kernels.cpu import panels
from atb_py.kernels.packing import Derived, Packing
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.tiling.base.spec import DType, Shape, TensorSpec
from atb_py.tiling.base.struct import changed
from atb_py.tiling.factors import Decoding, Factor, Factors
from atb_py.tiling.formats import ESCAPE_BYTES, GROUP, Format
from atb_py.tiling.linear.compress import CompressTiling
from atb_py.tiling.linear.quantize import QuantizeTiling


def packing_as(backend: Backend, weight: TensorSpec, format: Format, parts: int) -> Packing:
    shape, depth = panels.by_parts(weight.shape, parts), weight.shape[-1]
    if format.dtype == DType.INT8:
        return _quantized(backend, weight, format, shape)
    most_escapes = format.steps(depth) * ESCAPE_BYTES * format.has_escapes
    spec = TensorSpec((panels.panel_count(shape) * (format.panel_bytes(depth) + most_escapes),), DType.UINT8)

    def compute(values: torch.Tensor) -> torch.Tensor:
        values = values.reshape(shape).to(TORCH_DTYPES[format.dtype])
        return _compress(backend, values, spec) if format.has_escapes else panels.pack(values, format)

    undo = partial(_unpack, format, shape, weight.shape) if format.dtype == weight.dtype else None
    return Packing(format, Derived((format, parts), spec, compute, undo))


def _quantized(backend: Backend, weight: TensorSpec, format: Format, shape: Shape) -> Packing:
    def compute(name: str, spec: TensorSpec, values: torch.Tensor) -> torch.Tensor:
        values, result = (
            values.resolve_neg().contiguous().view(shape),
            backend.empty(spec.shape, TORCH_DTYPES[spec.dtype]),
        )
        tiling = changed(QuantizeTiling(weight=TensorSpec(shape, values.dtype), format=format), **{name: spec})
        backend.launch_once(tiling, None, **{"weight": values, name: result})
        return result if name == "out" else result.view(weight.shape[:-1])

    factors = Factors(Factor(DType.FLOAT16, GROUP)) if format.span else Factors()
    decoding = Decoding(factors, factors.panel_bytes(shape[3]))
    spec = TensorSpec(
        (panels.panel_count(shape) * (format.panel_bytes(shape[3]) + decoding.factor_bytes),), DType.UINT8
    )
    by_column = partial(compute, "scales", TensorSpec(shape[:3], DType.FLOAT32))
    scales = None if format.span else Derived("int8 scales", TensorSpec(weight.shape[:-1], DType.FLOAT32), by_column)
    return Packing(format, Derived((format, shape[1]), spec, partial(compute, "out", spec)), scales, decoding=decoding)


def _unpack(format: Format, shape: Shape, original: Shape, data: torch.Tensor) -> torch.Tensor:
    return panels.unpack(data, format, shape).reshape(original)


def _compress(backend: Backend, weight: torch.Tensor, room: TensorSpec) -> torch.Tensor:
    weight = weight.resolve_neg().contiguous()
    data = torch.empty(room.shape, dtype=torch.uint8, device=weight.device)
    backend.launch_once(
        CompressTiling(weight=TensorSpec(weight.shape, weight.dtype), out=room), weight=weight, out=data
    )
    return data[: panels.compressed_size(data, panels.panel_count(tuple(weight.shape)), weight.shape[3])]
