"""Weights as int8. They go by slices, so that a large weight is never whole in fp32."""

import torch

_ROWS = 1024
_LARGEST = 127


def row_scales(weight: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """One for each row, which is an output column."""
    return (torch.maximum(weight.amax(-1), -weight.amin(-1)).float() / _LARGEST).to(dtype)


def to_int8(weight: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Under `row_scales` in that dtype."""
    parts = weight.flatten(0, -2).split(_ROWS)
    return torch.cat([_rounded(part, row_scales(part, dtype)) for part in parts]).view(weight.shape)


def _rounded(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    ratios = values / scales.float()[..., None]
    return ratios.nan_to_num_(0).round_().clamp_(-_LARGEST, _LARGEST).to(torch.int8)
