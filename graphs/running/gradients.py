"""Inference only: asking for a gradient fails, and never passes in silence."""

from typing import Any, NoReturn

import torch

from atb_py.errors import AtbError

NO_GRADIENT = "atb-py computes no gradients; call it under torch.no_grad(), or detach the inputs"


class NoGradient(torch.autograd.Function):
    """Makes a backward pass through the results fail, where it would otherwise skip them in silence."""

    @staticmethod
    def forward(_context: Any, results: list[torch.Tensor], *_inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(results)

    @staticmethod
    def backward(_context: Any, *_gradients: Any) -> NoReturn:
        raise AtbError(NO_GRADIENT)
