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


def to_int8_groups(weight: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The values, and an fp16 scale for each group of a row."""
    groups = weight.unflatten(-1, (-1, group))
    exact = row_scales(groups)
    scales = exact.half()
    # Rounded up, a scale clips nothing, even where fp16 has few bits left for it.
    scales = (scales.view(torch.int16) + (scales < exact)).view(torch.float16)
    parts = zip(groups.flatten(0, -3).split(_ROWS), scales.flatten(0, -2).split(_ROWS), strict=True)
    return torch.cat([_rounded(*part) for part in parts]).view(weight.shape), scales


def _rounded(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    ratios = values / scales.float()[..., None]
    return ratios.nan_to_num_(0).round_().clamp_(-_LARGEST, _LARGEST).to(torch.int8)
