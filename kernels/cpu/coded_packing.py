"""Packs a file's quantized weight as it is: its codes in the smallest format that holds them, then its factors."""

import math
from collections import defaultdict
from functools import cache, partial

import torch
from torch.nn.functional import pad

from atb_py.kernels.backend import Backend
from atb_py.kernels.coded import Coded, Codes, Coding
from atb_py.kernels.coded_formats import Target, targets
from atb_py.kernels.cpu.panels import by_parts, panel_count
from atb_py.kernels.packing import Derived, Packing
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.factors import Factors
from atb_py.tiling.formats import GROUP, PANEL, Format
from atb_py.tiling.linear.pack_codes import PackCodesTiling

_PERIOD = 512  # values, at least, so that a period repays its transposing


def coded_packing(backend: Backend, weight: TensorSpec, coding: Coding, parts: int) -> Packing | None:
    depth = weight.shape[-1]
    spans = [factor.span for factor in coding.factors.all if factor and factor.span < depth]
    target = next((t for t in targets(coding, depth) if all(span % t.format.span == 0 for span in spans)), None)
    if not target or not _takes_factors(target.format, coding.factors):
        return None
    size = target.format.panel_bytes(depth) + target.decoding.factor_bytes
    spec = TensorSpec((panel_count(by_parts(weight.shape, parts)) * size,), DType.UINT8)
    packed = Derived(("codes", parts), spec, partial(_pack, backend, target, parts, spec))
    return Packing(target.format, packed, decoding=target.decoding)


def _takes_factors(format: Format, factors: Factors) -> bool:
    """The kernels take floats, with bytes for the fine factors, and no offsets for codes that are floats."""
    wanted = [(DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16), (DType.INT8, DType.UINT8)] * 2
    usual = all(not factor or factor.dtype in dtypes for factor, dtypes in zip(factors.all, wanted, strict=True))
    return usual and not (format is Format.FLOAT8 and (factors.mins or factors.fine_mins))


def _pack(backend: Backend, target: Target, parts: int, spec: TensorSpec, weight: Coded) -> torch.Tensor:
    shape = by_parts(weight.shape, parts)
    weight = weight.check("weight").map_rows(lambda tensor: tensor.reshape(*shape[:3], -1))
    data = weight.data if weight.data.stride(3) == 1 else weight.data.contiguous()
    out, moves = backend.empty(spec.shape, torch.uint8), _moves(weight.coding.codes, target.format)
    period = _period(weight.coding.codes)
    tiling = PackCodesTiling(
        data=TensorSpec(data.shape, data.dtype, data.stride()),
        moves=TensorSpec(moves.shape, moves.dtype),
        out=spec,
        depth=weight.depth,
        format=target.format,
        period_bytes=weight.coding.codes.row_bytes(period),
        period_steps=period // GROUP,
        flip=target.flip,
    )
    backend.launch_once(tiling, data=data, moves=moves, out=out)
    room = out[panel_count(shape) * target.format.panel_bytes(weight.depth) :].view(panel_count(shape), -1)
    torch.cat([_lines(factor) for factor in weight.factors if factor is not None], 1, out=room)
    return out


def _lines(factor: torch.Tensor) -> torch.Tensor:
    """[panels, bytes], from [matrices, parts, columns, spans]."""
    columns = pad(factor, (0, 0, 0, -factor.shape[2] % PANEL)) if factor.shape[2] % PANEL else factor
    lines = torch.unflatten(columns, 2, (-1, PANEL)).permute(0, 2, 1, 4, 3).clone(memory_format=torch.contiguous_format)
    return lines.view(torch.uint8).flatten(0, 2).flatten(1)


def _period(codes: Codes) -> int:
    whole_words = len(codes.places) * 4 // math.gcd(codes.block_bytes, 4)
    return math.lcm(whole_words, _PERIOD)


@cache
def _moves(codes: Codes, format: Format) -> torch.Tensor:
    """Bits that go the same way between the same two words share a move."""
    masks = defaultdict[tuple[int, int, int], int](int)
    for k in range(_period(codes)):
        block, within = divmod(k, len(codes.places))
        for i, place in enumerate(codes.places[within]):
            word, source = divmod(8 * block * codes.block_bytes + place, 32)
            line, bit = _place(format.bits, k, i)
            masks[line, word, (bit - source) % 32] |= 1 << bit
    moves = [(word, rotation, mask, line) for (line, word, rotation), mask in masks.items()]
    return torch.tensor(moves, dtype=torch.uint32, device="cpu")


def _place(bits: int, k: int, i: int) -> tuple[int, int]:
    """The line and the bit, in a format of so many bits, of bit i of code k."""
    below = 0
    while i >= below + (width := 1 << (bits - below).bit_length() - 1):
        below += width
    line, position = divmod(k % GROUP // 4, 8 // width)
    return k // GROUP * bits + below + line, k % 4 * 8 + position * width + i - below
