"""MXFP4 as gpt-oss ships it: a layer's experts in `NAME_blocks` and `NAME_scales`, and all else in floats."""

import torch

from atb_py.errors import expect
from atb_py.kernels.coded import Codes
from atb_py.models.checkpoints import mxfp4
from atb_py.models.checkpoints.schemes.scheme import Groups, Parts, Scheme, changed, grouped
from atb_py.models.stored import Stored

_BLOCK, _BLOCK_BYTES = 32, 16


class Mxfp4(Scheme):
    def matrices(self, module: str, parts: Parts) -> dict[str, Stored]:
        names = [name.removesuffix("_blocks") for name in parts if name.endswith("_blocks")]
        return {name: _experts(name, parts) for name in names}


def _experts(name: str, parts: Parts) -> Stored:
    """The file has a row for each output, and the model a row for each input."""
    shape = parts[f"{name}_blocks"].shape
    valid = len(shape) == 4 and all(shape) and shape[3] == _BLOCK_BYTES
    expect(valid, f"{name}_blocks", f"shape [experts, rows, blocks, {_BLOCK_BYTES}]", list(shape))
    blocks = parts.take(f"{name}_blocks", [torch.uint8], shape)
    exponents = parts.take(f"{name}_scales", [torch.uint8], shape[:3])

    experts, rows, count, _ = shape
    data = blocks.map_rows((experts * rows, count * _BLOCK_BYTES), lambda tensor: tensor.reshape(experts * rows, -1))
    scales = changed(exponents, (experts * rows, count), torch.bfloat16, lambda e: mxfp4.halved_scales(e.flatten(0, 1)))
    joined = grouped(name, Codes.in_order(mxfp4.NUMBERS), Groups(count * _BLOCK, _BLOCK), data, scales)
    return joined.map_rows((experts, rows, count * _BLOCK), lambda all: all.unflatten(0, (experts, rows))).transposed()
