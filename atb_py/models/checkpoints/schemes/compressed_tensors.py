"""compressed-tensors, as llmcompressor writes it: integers in words or in bytes, FP8 and MXFP4."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import AfterValidator, Field, PositiveInt, model_validator

from atb_py.errors import AtbError, expect
from atb_py.kernels.coded import INT8_NUMBERS, Codes
from atb_py.models.checkpoints import mxfp4
from atb_py.models.checkpoints.patterns import checked, matches
from atb_py.models.checkpoints.schemes import words
from atb_py.models.checkpoints.schemes.fp8 import E4M3, RUNTIME_SCALES
from atb_py.models.checkpoints.schemes.gptq import Bits, GroupSize
from atb_py.models.checkpoints.schemes.scheme import (
    Groups,
    Parts,
    Scheme,
    Settings,
    as_bytes,
    changed,
    grouped,
    integer_codes,
    take_scales,
    transposed,
)
from atb_py.models.stored import Stored
from atb_py.tiling.base.platform import ceil_div

_Format = Literal[
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized", "mixed-precision"
]
_BYTE_CODES = {torch.int8: Codes.in_order(INT8_NUMBERS), torch.float8_e4m3fn: E4M3}


def _checked(target: str) -> str:
    if target.startswith("re:"):
        checked(target[3:])
    return target


_Target = Annotated[str, AfterValidator(_checked)]
_Nothing = Annotated[dict[str, Any], Field(max_length=0)] | None


class _Weights(Settings):
    num_bits: Bits = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"]
    group_size: GroupSize | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None

    @model_validator(mode="after")
    def _has_its_sizes(self) -> Self:
        if not {"group": self.group_size, "block": self.block_structure}.get(self.strategy, True):
            raise ValueError(f"the strategy {self.strategy} needs a size")
        return self

    @property
    def block(self) -> tuple[int | None, int | None]:
        """The rows and the columns that share a scale. None is all."""
        sizes = {"channel": (1, None), "group": (1, self.group_size), "block": self.block_structure}
        return sizes.get(self.strategy) or (None, None)


class _Group(Settings):
    targets: list[_Target]
    weights: _Weights | None = None
    format: _Format | Literal["dense"] | None = None


class _Sparsity(Settings):
    format: Literal["dense"] = "dense"


class CompressedTensors(Scheme):
    format: _Format
    config_groups: dict[str, _Group]
    ignore: list[_Target] | None = None
    sparsity_config: _Sparsity | None = None
    moe_sparsity_config: _Nothing = None
    transform_config: _Nothing = None  # rotations, made as it runs

    def matrix(self, module: str, parts: Parts) -> Stored | None:
        parts.drop(*RUNTIME_SCALES, *(name.replace("scale", "zero_point") for name in RUNTIME_SCALES))
        if "weight_scale" not in parts and "weight_packed" not in parts:
            return None
        weights = self._weights_of(module)
        if "weight_packed" not in parts:
            return _in_bytes(module, parts, weights)
        return (_in_words if weights.type == "int" else _in_mxfp4)(module, parts, weights)

    def _weights_of(self, module: str) -> _Weights:
        expect(not _closest(module, self.ignore or ()), "weight", "floats, as `ignore` names it", "a quantized matrix")
        by_target = {target: group.weights for group in self.config_groups.values() for target in group.targets}
        if weights := by_target.get(_closest(module, by_target)):
            return weights
        raise AtbError("is quantized, but none of config_groups says how")


def _closest(module: str, targets: Iterable[str]) -> str:
    """As in the package, the module's own name comes before a pattern, and that before its class."""
    names = sorted(targets)
    patterns = [name for name in names if name.startswith("re:") and matches(name[3:], module)]
    kind = "Embedding" if module.endswith("embed_tokens") else "Linear"
    return next((name for name in (module, *patterns, kind) if name in names), "")


def _in_words(module: str, parts: Parts, weights: _Weights) -> Stored:
    bits, (block_rows, size) = weights.num_bits, weights.block
    rows, depth = parts.take("weight_shape", [torch.int64, torch.int32], (2,)).tensor().tolist()
    expect(rows > 0 and depth > 0, "weight_shape", "sizes above 0", [rows, depth])
    data = as_bytes(parts.take("weight_packed", [torch.int32], (rows, ceil_div(depth * bits, 32))))
    groups = _groups(parts, weights, depth, size)
    scales, zeros = take_scales(parts, "weight_scale", rows, groups, block_rows), None
    if not weights.symmetric:
        expect(block_rows == 1, "strategy", "group or channel, with zero points", weights.strategy)
        packed = transposed(parts.take("weight_zero_point", [torch.int32], (ceil_div(rows * bits, 32), groups.count)))
        zeros = changed(packed, scales.shape, torch.uint8, lambda t: words.unpacked(t, bits)[:, :rows].T.contiguous())
    return grouped(module, integer_codes(bits, centred=weights.symmetric), groups, data, scales, zeros)


def _in_bytes(module: str, parts: Parts, weights: _Weights) -> Stored:
    dtype = torch.int8 if weights.type == "int" else torch.float8_e4m3fn
    weight, (block_rows, size) = parts.take("weight", [dtype]), weights.block
    groups = _groups(parts, weights, weight.shape[1], size)
    scales, zeros = take_scales(parts, "weight_scale", weight.shape[0], groups, block_rows), None
    if not weights.symmetric:
        zeros = take_scales(parts, "weight_zero_point", weight.shape[0], groups, block_rows, [torch.int8])
    return grouped(module, _BYTE_CODES[dtype], groups, as_bytes(weight), scales, zeros)


def _in_mxfp4(module: str, parts: Parts, weights: _Weights) -> Stored:
    found = (weights.num_bits, weights.block, weights.symmetric)
    expect(found == (4, (1, 32), True), "packed floats", "MXFP4: 4 bits, in symmetric groups of 32", weights)
    data = parts.take("weight_packed", [torch.uint8])
    groups = _groups(parts, weights, 2 * data.shape[1], 32)
    exponents = parts.take("weight_scale", [torch.uint8], (data.shape[0], groups.count))
    scales = changed(exponents, exponents.shape, torch.bfloat16, mxfp4.halved_scales)
    return grouped(module, Codes.in_order(mxfp4.NUMBERS), groups, data, scales)


def _groups(parts: Parts, weights: _Weights, depth: int, size: int | None) -> Groups:
    ordered = weights.actorder in (True, "group", "dynamic")
    expect("weight_g_idx" in parts or not ordered, "weight_g_idx", "a tensor, as actorder is group", "none")
    return Groups.of(depth, size, parts, "weight_g_idx")
