"""Random quantized weights of every kind of coding, and their values."""

import itertools

import pytest
import torch

from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.ir.constants import CodedConstant
from atb_py.graphs.passes import Options
from atb_py.kernels.coded import E4M3_NUMBERS, INT8_NUMBERS, Coded, Codes, Coding
from atb_py.kernels.packing import Wishes
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.factors import Factor, Factors

F32, F16, BF16, I8, U8 = torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.uint8
TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# The numbers, and the dtype and the span of each factor.
KINDS = {
    "2 bits, with mins in two levels": (range(4), (F16, 256), (U8, 16), (F16, 256), (U8, 16)),
    "3 bits": (range(-4, 4), (F16, 256), (I8, 16)),
    "4 bits": (range(-8, 8), (F16, 32)),
    "4 bits, with zero points": (range(16), (BF16, 96), None, None, (U8, 96)),
    "4 bits, in half groups": (range(-8, 8), (F32, 16)),
    "5 bits, with mins": (range(32), (F16, 32), None, (F16, 32)),
    "6 bits": (range(-32, 32), (F16, 256), (I8, 16)),
    "8 bits, with zero points": (range(256), (F16, 128), None, None, (U8, 128)),
    "int8, by rows": (INT8_NUMBERS, (F32, 4096)),
    "a table": (TABLE, (F16, 32)),
    "a small table": ((0, 1, 2, 3, 4, 6, 8, 15, 0, -1, -2, -3, -4, -6, -8, -16), (BF16, 32)),
    "e4m3": (E4M3_NUMBERS, (F32, 128)),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def quantized(kind, *shape, seed=0):
    """A constant, and its values in float64. Its codes lie in blocks of 8 with a spare byte, their bits shuffled."""
    generator = torch.Generator().manual_seed(seed)
    numbers, *levels = KINDS[kind]
    *rows, depth = shape
    width, numbers = len(numbers).bit_length() - 1, tuple(numbers)
    codes = torch.randint(len(numbers), (*rows, -(-depth // 8) * 8), generator=generator)
    codes -= torch.tensor(numbers).isnan()[codes].long()
    places = torch.randperm(8 * width + 8, generator=torch.Generator().manual_seed(1))[: 8 * width].view(8, width)
    flags = torch.ones(*rows, codes.shape[-1] // 8, 8 * width + 8, dtype=torch.long)
    flags[..., places] = codes.unflatten(-1, (-1, 8))[..., None] >> torch.arange(width) & 1
    data = (flags.unflatten(-1, (-1, 8)) << torch.arange(8)).sum(-1).flatten(-2).byte()

    def factor(dtype, span):
        size = (*rows, -(-depth // span))
        if dtype.is_floating_point:
            return (torch.randn(size, generator=generator) / max(map(abs, numbers[:120])) / 64).to(dtype)
        return torch.randint(-8 if dtype == I8 else 0, min(len(numbers), 200), size, generator=generator).to(dtype)

    tensors = [level and factor(*level) for level in levels]
    scales, fine, mins, fine_mins = (
        None if level is None else tensor.double().repeat_interleave(level[1], -1)[..., :depth]
        for tensor, level, _ in itertools.zip_longest(tensors, levels, range(4))
    )
    scales = scales * (1 if fine is None else fine)
    offsets = (0 if mins is None else mins) if fine_mins is None else (scales if mins is None else mins) * fine_mins
    values = scales * torch.tensor(numbers).double()[codes[..., :depth]] - offsets

    factors = Factors(*(Factor(DType.of(level[0]), level[1]) if level else Factor() for level in levels))
    coding = Coding(Codes(tuple(map(tuple, places.tolist())), width + 1, numbers), factors)
    return CodedConstant(TensorSpec(shape, F32), coding, lambda: Coded(coding, depth, data, *tensors)), values


def graph_of(function, **wishes):
    return FunctionGraph(function, Options(weights=Wishes(**wishes)))


def uniform_rows(numbers):
    """A row for each code, which holds nothing else."""
    codes, count = Codes.in_order(numbers), len(numbers)
    flags = (torch.arange(count)[:, None] >> torch.arange(codes.bits) & 1).repeat(1, 64).unflatten(1, (-1, 8))
    coding, data = Coding(codes, Factors(Factor(DType.FLOAT32, 64))), (flags << torch.arange(8)).sum(2).byte()
    return CodedConstant(TensorSpec((count, 64), F32), coding, lambda: Coded(coding, 64, data, torch.ones(count, 1)))
