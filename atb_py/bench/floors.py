"""What the hardware allows, measured beside the work that it bounds, and never by our own kernels."""

from functools import partial

import torch

from atb_py.bench.timing import Trial, best, interleave, repeating
from atb_py.kernels.devices import backend_for

_MATRIX, _SMALL_MATRIX = 2048, 512
_PRODUCTS = {"fp32": (torch.float32, torch.mm), "bf16": (torch.bfloat16, torch.mm), "int8": (torch.int8, torch._int_mm)}


def filled(size: int) -> torch.Tensor:
    """In huge pages, as our own large tensors are."""
    return backend_for(torch.device("cpu")).empty((max(size // 4, 1),), torch.float32).fill_(1)


def copying(traffic: int) -> Trial:
    """The time of a plain copy that reads and writes this many bytes in all, between buffers that exist."""
    source, target = filled(traffic // 2), filled(traffic // 2)
    return repeating(lambda: target.copy_(source))


def multiplying(*, int8: bool) -> tuple[str, Trial]:
    """Seconds for one operation in torch's large product, in the fastest type that such weights allow; and the type."""
    names = ["fp32", "bf16", *["int8"] * int8]
    # A type that the processor lacks can be very slow, so the choice is made on small matrices.
    name = best(interleave({name: _product(name, _SMALL_MATRIX) for name in names}, 5))
    return name, _product(name, _MATRIX)


def _product(name: str, side: int) -> Trial:
    dtype, multiply = _PRODUCTS[name]
    x, weight = torch.randint(-9, 9, (2, side, side)).to(dtype)
    trial = repeating(partial(multiply, x, weight.T))
    return lambda: trial() / (2 * side**3)
