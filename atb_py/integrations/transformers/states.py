"""A recurrent layer's states stay in transformers' own cache layer, so that beams and the stock forward find them."""

from typing import Any

import torch
from torch import Tensor

from atb_py.models.families.step import LayerSpec

_CONVOLUTION = 2  # axes of its state: ours is [taps - 1, channels], and theirs [channels, taps], with one tap to spare


def can_hold(layer: Any) -> bool:
    return type(layer).__name__ == "LinearAttentionLayer" and not layer.record_past


def take(layer: Any, spec: LayerSpec, rows: int, device: torch.device) -> list[Tensor]:
    def state(shape: tuple[int, ...]) -> Tensor:
        if not layer.has_previous_state[0]:
            return torch.empty(rows, *shape, dtype=torch.float32, device=device)
        held: Tensor = layer.conv_states[0][..., 1:].mT if len(shape) == _CONVOLUTION else layer.recurrent_states[0]
        return held.float().contiguous()

    return [state(shape) for shape in spec.states]


def put_back(layer: Any, states: list[Tensor], length: int, dtype: torch.dtype) -> None:
    for state in states:
        if state.dim() - 1 == _CONVOLUTION:
            layer.update_conv_state(torch.nn.functional.pad(state.mT, (1, 0)).to(dtype))
        else:
            layer.update_recurrent_state(state)
    layer.cumulative_length_linear.fill_(length)
