"""FP8, as DeepSeek and Qwen3 ship it: e4m3 with a scale for each block, or else one for each matrix."""

from typing import Literal

import torch
from pydantic import PositiveInt

from atb_py.errors import AtbError
from atb_py.kernels.coded import E4M3_NUMBERS, Codes
from atb_py.models.checkpoints.schemes.scheme import Groups, Parts, Scheme, as_bytes, grouped, take_scales
from atb_py.models.stored import Stored

E4M3 = Codes.in_order(E4M3_NUMBERS)

# Of activations and of the KV cache, neither of which is rounded to 8 bits here.
RUNTIME_SCALES = ("input_scale", "output_scale", "activation_scale", "kv_scale", "q_scale", "k_scale", "v_scale")


class Fp8(Scheme):
    fmt: Literal["e4m3"] | None = None
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None

    def matrix(self, module: str, parts: Parts) -> Stored | None:
        parts.drop(*RUNTIME_SCALES)
        for name, part in parts.items():
            if part.form == torch.float8_e4m3fn and len(part.shape) == 3:
                raise AtbError(f"{name}: FP8 experts in one tensor are not supported; each needs its own matrices")
        if "weight" not in parts or parts["weight"].form != torch.float8_e4m3fn:
            return None
        weight = parts.take("weight", [torch.float8_e4m3fn])
        (rows, depth), (block_rows, size) = weight.shape, self.weight_block_size or (None, None)
        groups = Groups.of(depth, size, parts)
        # Despite its name, it multiplies.
        name = "weight_scale" if "weight_scale" in parts else "weight_scale_inv"
        return grouped(module, E4M3, groups, as_bytes(weight), take_scales(parts, name, rows, groups, block_rows))
