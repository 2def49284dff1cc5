"""Weights as int8, with one scale for each row, which is an output column."""

import torch


def row_scales(weight: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return (torch.maximum(weight.amax(-1), -weight.amin(-1)).float() / 127).to(dtype)


def to_int8(weight: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Under `row_scales` in that dtype. By slices, so that a large weight is never whole in fp32."""
    ratios = (part / row_scales(part, dtype).float()[:, None] for part in weight.split(1024))
    return torch.cat([ratio.nan_to_num_(0).round_().clamp_(-127, 127).to(torch.int8) for ratio in ratios])
