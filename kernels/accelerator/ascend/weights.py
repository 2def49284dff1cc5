"""The layouts that torch_npu's products read their weights in.

Its quantized products take a weight as (number + offset) * scale, with numbers of 4 or 8 bits, and a scale and an
offset in the activations' dtype for each group of a row.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from atb_py.kernels.accelerator.ascend.library import HALVES, torch_npu
from atb_py.kernels.accelerator.quantizing import int8_rows, to_int4
from atb_py.kernels.coded import Coded, Coding
from atb_py.kernels.packing import Derived, Packing, Wishes
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.tiling.base.spec import DType, TensorSpec, dense_strides
from atb_py.tiling.base.view import View
from atb_py.tiling.factors import Decoding, Factor, Factors
from atb_py.tiling.formats import GROUP, Format

MAX_SIDE = 65535
_MAX_EXPERTS = 1024
_ND, _NZ = 2, 29  # CANN's numbers for plain rows, and for the fractals of 16 by 16 that its cubes read
_FRACTAL = 16
_WORD = 8  # numbers of 4 bits in an int32, in an order that only torch_npu knows
_SLICE = 1024  # rows that are converted at a time, so that a weight is never whole in fp32
_MAX_OFFSET = 2**14  # beside which the numbers are lost in rounding


def fits(weight: TensorSpec) -> bool:
    return weight.shape[-1] <= MAX_SIDE and (weight.rank == 2 or weight.shape[0] <= _MAX_EXPERTS)


def packing(weight: TensorSpec, x: DType, wishes: Wishes, device: torch.device) -> Packing | None:
    """Outside its own graph compiler, torch_npu takes NZ only for a dense product of floats."""
    if x not in HALVES:
        return None
    if wishes.bits and fits(weight):
        return (max(wishes.bits, wishes.least_bits) == 4 and _int4(weight, x, device)) or int8_rows(weight, x)
    if wishes.bits or weight.dtype != x:
        return None
    if weight.rank != 2:  # as they are; a product learns only from a packing that it may round more
        return Packing(Format.NONE, Derived("rows", weight, Tensor.detach, Tensor.detach)) if wishes.fast else None
    if any(size % _FRACTAL for size in weight.shape):
        return None
    return Packing(Format.NONE, Derived("NZ", weight, partial(_cast, _NZ, device), partial(_cast, _ND, device), True))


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


@dataclass(frozen=True)
class _Groups:
    """A weight in groups. Its specs have the usual rows, but all scales lie before all offsets.

    An expert's factors, and its numbers of 4 bits, lie transposed: only so does the wheel document their order.
    """

    weight: TensorSpec
    x: DType
    bits: int
    span: int
    shifted: bool  # its offsets are not all zero

    @property
    def _has_offsets(self) -> bool:
        return self.shifted or self.weight.rank == 3  # which the grouped product demands

    @property
    def is_taken(self) -> bool:
        rows, depth = self.weight.shape[-2:]
        whole = depth % self.span == 0 and self.span % GROUP == 0 and fits(self.weight)
        if self.weight.rank == 2:
            return whole
        return whole and (rows % _WORD == 0 and rows <= MAX_SIDE if self.bits == 4 else self.span == depth)

    def packing(
        self, cut: Callable[[Any], Iterator[Any]], numbers: Callable[[Any], Tensor], factors: Callable[[Any], Tensor]
    ) -> Packing:
        """`cut` gives the source's rows in slices, and the others a slice's int8 numbers and its [2, rows, groups]."""
        (*rows, depth), planes = self.weight.shape, 1 + self._has_offsets
        length, dtype = (depth // _WORD, DType.INT32) if self.bits == 4 else (depth, DType.INT8)
        data = TensorSpec((*rows, length), dtype)
        scales = TensorSpec((*rows, planes * (depth // self.span)), self.x)

        def all_numbers(source: Any) -> Tensor:
            values = torch.cat([numbers(part) for part in cut(source)]).view(self.weight.shape)
            return (self._words(values) if self.bits == 4 else values).view(data.shape)

        def all_factors(source: Any) -> Tensor:
            values = torch.cat([factors(part)[:planes].to(TORCH_DTYPES[self.x]) for part in cut(source)], 1)
            return (values.unflatten(1, rows).mT if self.weight.rank == 3 else values).reshape(scales.shape)

        factor = Factor(self.x, self.span)
        return Packing(
            Format.NONE,
            Derived(("numbers", self), data, all_numbers),
            Derived(("factors", self), scales, all_factors),
            decoding=Decoding(Factors(factor, fine_mins=factor if self._has_offsets else Factor())),
        )

    def _words(self, numbers: Tensor) -> Tensor:
        matrices = numbers.mT if self.weight.rank == 3 else numbers[None]
        parts = (part.int().contiguous() for matrix in matrices for part in matrix.split(_SLICE))
        return torch.cat([torch_npu().npu_convert_weight_to_int4pack(part) for part in parts])


def quantized_operands(tiling: Any) -> tuple[View, View, View | None]:
    """A launch's numbers as [matrices, depth, rows], and its scales and offsets as [matrices, groups, rows]."""
    weight, scales, factors = tiling.weight, tiling.scales, tiling.decoding.factors
    (matrices, rows, _), groups = weight.shape, factors.scales.count(tiling.depth)
    if tiling.experts and weight.dtype == DType.INT32:
        weight = weight.strided(shape := (matrices, tiling.depth, rows // _WORD), dense_strides(shape))
    else:
        weight = weight.permute(0, 2, 1)
    if not groups:
        return weight, scales.strided((matrices, 1, rows), (scales.strides[0], 1, 1)), None
    strides = (groups * rows, *((rows, 1) if tiling.experts else (1, groups)))
    first, second = (scales.strided((matrices, groups, rows), strides, i * matrices * strides[0]) for i in range(2))
    return weight, first, second if factors.fine_mins else None


def _int4(weight: TensorSpec, x: DType, device: torch.device) -> Packing | None:
    if not (groups := _Groups(weight, x, 4, GROUP, shifted=False)).is_taken:
        cause = f"4 bits need a depth that is a multiple of {GROUP}, and of experts rows that are a multiple of {_WORD}"
        warnings.warn(f"atb-py: a weight of {list(weight.shape)} keeps 8 bits on npu, where {cause}", stacklevel=1)
        return None

    def cut(values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        return (to_int4(part.to(device), TORCH_DTYPES[x]) for part in values.flatten(0, -2).split(_SLICE))

    return groups.packing(cut, lambda part: part[0], lambda part: torch.stack([part[1], torch.zeros_like(part[1])]))


def coded_packing(weight: TensorSpec, coding: Coding, x: DType, device: torch.device) -> Packing | None:
    """A file's codes keep their numbers, if those are integers. Its factors are multiplied out, and rounded to x's."""
    numbers, factors, depth = coding.codes.numbers, coding.factors, weight.shape[-1]
    if x not in HALVES or not all(float(number).is_integer() for number in numbers):
        return None
    low, high = int(min(numbers)), int(max(numbers))
    bits, has_mins = 4 if high - low < 16 else 8, bool(factors.mins or factors.fine_mins)
    shift = (low + high + 1) // 2 if has_mins or max(high, ~low) >> (bits - 1) else 0
    span = math.gcd(*(factor.span for factor in factors.all if factor and factor.span < depth)) or depth
    if not (groups := _Groups(weight, x, bits, span, shifted=has_mins or bool(shift))).is_taken:
        return None

    def cut(coded: Coded) -> Iterator[Coded]:
        flat = coded.check("weight").map_rows(lambda tensor: tensor.flatten(0, -2))
        for first in range(0, len(flat.data), _SLICE):
            yield flat.map_rows(lambda tensor, i=first: tensor[i : i + _SLICE].to(device))  # type: ignore[misc]

    def shifted_numbers(part: Coded) -> Tensor:
        table = torch.tensor([number - shift for number in numbers], dtype=torch.int8, device=device)
        _, is_flat = _factors(part, span, shift)
        return table[part.codes()].masked_fill(is_flat.repeat_interleave(span, 1), 0)

    return groups.packing(cut, shifted_numbers, lambda part: _factors(part, span, shift)[0])


def _factors(coded: Coded, span: int, shift: int) -> tuple[Tensor, Tensor]:
    """Scales and offsets, and the groups whose scale is nothing beside their minimum. Those become (0 + 1) * that."""
    scales, mins = coded.multiplied_out(span)
    if mins is None:
        return torch.stack([scales, torch.full_like(scales, shift)]), torch.zeros_like(scales, dtype=torch.bool)
    is_flat = scales.abs() * _MAX_OFFSET <= mins.abs()
    return torch.stack([torch.where(is_flat, -mins, scales), torch.where(is_flat, 1, shift - mins / scales)]), is_flat
