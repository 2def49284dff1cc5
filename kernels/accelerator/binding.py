"""Matches a tiling to the parameters of its kernel's functions, by name."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from atb_py.kernels.triton.common.kernel import Kernel
from atb_py.tiling.accelerator import programs
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.spec import DType
from atb_py.tiling.base.struct import Tiling

_OPTIONS = ("num_warps", "num_stages", "maxnreg", "enable_fp_fusion")  # the constants that are for the compiler


class Pointer(NamedTuple):
    operand: int  # its place among the step's operands
    dtype: DType


class Call(NamedTuple):
    """One launch of a Triton function. It also takes `t` and, if it names one, a fp32 `workspace`."""

    function: Any
    programs: int
    pointers: dict[str, Pointer]
    constants: dict[str, Any]  # the variant, and None for each absent tensor


def bind(tiling: Tiling, kernel: Kernel, platform: Platform) -> Sequence[Call]:
    pointers: dict[str, Pointer] = {}
    # Unless it is asked for fused multiply-adds, Triton 3.9 warns, and later ones leave them out.
    constants = dict(tiling.variant, enable_fp_fusion=True) if platform.kind == "cuda" else dict(tiling.variant)
    for operand, (name, spec, indices) in enumerate(tiling.operands()):
        if spec:
            pointers[name] = Pointer(operand, _seen_as(spec.dtype, kernel, indices=indices))
        else:
            constants[name] = None
    counts = programs(platform, tiling.blocks, cube=kernel.cube), programs(platform, tiling.finish_blocks)
    return [
        Call(function, count, _named(pointers, function.arg_names), _named(constants, [*function.arg_names, *_OPTIONS]))
        for function, count in zip(kernel.functions(tiling), counts, strict=False)
    ]


def _named(values: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def _seen_as(dtype: DType, kernel: Kernel, *, indices: bool) -> DType:
    if dtype == DType.COMPLEX64:
        return DType.FLOAT32 if kernel.complex_as_floats else DType.INT64
    if dtype == DType.UINT32 and indices:
        return DType.INT32  # an index from 2^31 on turns negative, and is masked like any other out of range
    return {DType.BOOL: DType.INT8, DType.UINT64: DType.INT64}.get(dtype, dtype)
