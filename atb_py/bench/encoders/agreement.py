"""Checks a result against eager torch in fp32 before it is timed, so that a broken export cannot win."""

import torch

from atb_py.errors import AtbError

# For the norm of the error, as a share of the truth's. An unrelated result is off by more than 1.
_TOLERANCES = {"fp32": 1e-4, "bf16": 0.05, "int8": 0.35}


def checked_error(name: str, result: torch.Tensor, truth: torch.Tensor, precision: str) -> float:
    error = float((result.float() - truth).norm() / truth.norm()) if result.shape == truth.shape else torch.inf
    if not error <= _TOLERANCES[precision]:
        raise AtbError(f"{name} is off by {error:.2%}, and {precision} allows {_TOLERANCES[precision]:.2%}")
    return error
