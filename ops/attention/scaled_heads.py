"""An int8 cache that needs no calibration: each head of each token is its bytes, and then their fp32 scale."""

import torch
from torch import Tensor

from atb_py.tiling.attention.attention import SCALE_BYTES
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec


def gains_scales(cache: TensorSpec | None, rows: TensorSpec) -> bool:
    return cache is not None and cache.dtype == DType.INT8 and rows.dtype in FLOATS


def with_scales(heads: Tensor) -> Tensor:
    """The largest magnitude becomes 127. A head that is not finite gets a scale that is not, and so stands for NaN."""
    heads = heads.float()
    scales = torch.nn.functional.pad(heads.abs(), (0, 1)).amax(-1, keepdim=True) / 127
    levels = (heads / scales).nan_to_num(0).round().clamp(-128, 127)
    scale_bytes = _reinterpreted(scales, torch.int8).view(*heads.shape[:-1], SCALE_BYTES)
    return torch.cat([levels.to(torch.int8), scale_bytes], -1)


def stood_for(heads: Tensor) -> Tensor:
    scales = _reinterpreted(heads[..., -SCALE_BYTES:], torch.float32).view(*heads.shape[:-1], 1)
    return heads[..., :-SCALE_BYTES] * scales


def _reinterpreted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Flat, and through a new tensor: torch refuses the strides that an empty one or an axis of 1 may keep."""
    return x.new_empty(x.numel()).copy_(x.flatten()).view(dtype)
