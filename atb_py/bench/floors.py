"""What the hardware allows, measured beside the work that it bounds."""

import torch

import atb_py as atb
from atb_py.bench.timing import Trial, repeating
from atb_py.kernels.devices import backend_for

_BEYOND_CACHES = 512 << 20
_MATRIX = 1536


def _filled(size: int) -> torch.Tensor:
    """In huge pages, as our own large tensors are."""
    return backend_for(torch.device("cpu")).empty((max(size // 4, 1),), torch.float32).fill_(1)


def copying(traffic: int) -> Trial:
    """The time of a plain copy that reads and writes this many bytes in all, between buffers that exist."""
    source, target = _filled(traffic // 2), _filled(traffic // 2)
    return repeating(lambda: target.copy_(source))


def reading() -> Trial:
    """Seconds to read one byte from memory: by torch's reductions or by our product, whichever is fastest."""
    data = _filled(_BEYOND_CACHES)
    first, second = data.chunk(2)
    weight, row = data.view(-1, 4096), torch.ones(4096)
    ours = atb.graph(lambda x: atb.linear(x, weight))
    trials = [repeating(reader) for reader in (data.sum, lambda: first.dot(second), lambda: ours(row))]
    return lambda: min(trial() for trial in trials) / data.nbytes


def multiplying() -> Trial:
    """Seconds for one floating-point operation in a large fp32 product: torch's or ours, whichever is faster."""
    x, weight = torch.randn(_MATRIX, _MATRIX), torch.randn(_MATRIX, _MATRIX).bfloat16()
    wide, ours = weight.float(), atb.graph(lambda x: atb.linear(x, weight))
    trials = [repeating(lambda: x @ wide), repeating(lambda: ours(x))]
    return lambda: min(trial() for trial in trials) / (2 * _MATRIX**3)
