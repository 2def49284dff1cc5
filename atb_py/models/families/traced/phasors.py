"""A rope that is written with complex numbers, as DeepSeek-V2's is, in the real form that the planner knows."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from atb_py.graphs.tracing.traced import Traced


@dataclass(frozen=True)
class _Turn:
    """What `polar` gives. Each table has every value twice, once for each half of a pair."""

    cos: Tensor
    sin: Tensor

    def __mul__(self, factor: float) -> "_Turn":
        return _Turn(self.cos * factor, self.sin * factor)

    def unsqueeze(self, axis: int) -> "_Turn":
        return _Turn(self.cos.unsqueeze(axis), self.sin.unsqueeze(axis))

    def to(self, device: torch.device) -> "_Turn":
        return _Turn(self.cos.to(device), self.sin.to(device))


class _Pairs:
    """What `view_as_complex` gives."""

    def __init__(self, pairs: Tensor) -> None:
        self.pairs, self.device = pairs, pairs.device

    def __mul__(self, turn: _Turn) -> "_Pairs":
        x = self.pairs.flatten(-2)
        rotated = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        return _Pairs((x * turn.cos + rotated * turn.sin).unflatten(-1, (-1, 2)))

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].pairs if function is torch.view_as_real else NotImplemented


class Phasors(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.view_as_complex and isinstance(args[0], Traced):
            return _Pairs(args[0])
        if function is torch.polar and isinstance(args[1], Traced):
            length, angle = args
            return _Turn(*((length * table).repeat_interleave(2, -1) for table in (angle.cos(), angle.sin())))
        return function(*args, **(kwargs or {}))
