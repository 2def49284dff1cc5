"""MXFP4: 4-bit floats, with a power of two for each 32. Doubled, they are integers, and so the scales are halved."""

import torch

NUMBERS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def halved_scales(exponents: torch.Tensor) -> torch.Tensor:
    """2 ** (exponent - 128) in bf16, where the two smallest are subnormal."""
    exponents = exponents.to(torch.int16)
    return torch.maximum((exponents - 1) << 7, (exponents + 1) << 5).view(torch.bfloat16)
