"""The references for a head's norm and rotation, which several ops share."""

import torch

from atb_py.tiling.base.heads import NormKind


def statistics(kind: NormKind, x: torch.Tensor, eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and rstd along the last axis, such that the norm is (x - mean) * rstd.

    >>> statistics(NormKind.LAYER, tensor([1.0, 5.0]), eps=0)
    (tensor([3.]), tensor([0.5000]))
    """
    mean = x.new_zeros(())
    for _ in range(2 if kind == NormKind.LAYER else 0):  # the second round takes out the rounding of the first
        mean = mean + (x - mean).mean(-1, keepdim=True)
    if kind == NormKind.L2:
        return mean, 1 / x.norm(dim=-1, keepdim=True).clamp(min=eps)
    return mean, ((x - mean).square().mean(-1, keepdim=True) + eps).rsqrt()


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, chunk: int) -> torch.Tensor:
    """Turns each pair of chunks (a, b) to (-b, a), as far along the last axis as the tables reach.

    >>> rotate(tensor([1.0, 2.0, 3.0, 4.0]), cos=zeros(4), sin=ones(4), chunk=2)
    tensor([-3., -4.,  1.,  2.])
    """
    width = cos.shape[-1]
    head, rest = x[..., :width], x[..., width:]
    a, b = head.unflatten(-1, (width // (2 * chunk), 2, chunk)).unbind(-2)
    turned = torch.stack([-b, a], -2).flatten(-3)
    return torch.cat([head * cos + turned * sin, rest], -1)
