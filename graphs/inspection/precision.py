"""How references compute, and how near to them a kernel must come."""

import torch

from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.tiling.base.spec import FLOATS, DType

TOLERANCES = {torch.bfloat16: 2.0**-7, torch.float16: 2.0**-9, torch.float32: 2.0**-14, torch.complex64: 2.0**-14}


def widened(dtype: DType, tensor: torch.Tensor) -> torch.Tensor:
    """A value of this dtype, as a reference holds it: floats in 64 bits."""
    if dtype == DType.COMPLEX64:
        return tensor.to(torch.complex128)
    return tensor.double() if dtype in FLOATS else tensor.to(TORCH_DTYPES[dtype])
