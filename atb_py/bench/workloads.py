"""The operator benchmarks: our call, and the same work in the plain PyTorch that a model would have."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import atb_py as atb
from atb_py.check.cases.headline import rotation_matrix

_HIDDEN, _INNER, _HEADS, _KV_HEADS, _WIDTH = 4096, 14336, 32, 8, 128  # Llama-8B's


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[], tuple[Tensor, ...]]
    ours: Callable[..., Any]  # takes the tensors, and `out`
    plain: Callable[..., Any]
    traffic: int | None = None  # in bytes, where that is not all of the inputs and outputs


def _normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype)


def _tables(*shape: int, dtype: torch.dtype = torch.bfloat16) -> tuple[Tensor, Tensor]:
    angles = torch.rand(shape) * torch.pi
    return angles.sin().to(dtype), angles.cos().to(dtype)


def _flux() -> tuple[Tensor, ...]:
    streams = [_normal(1, length, 24, 128) for length in (4096, 512) for _ in "qkv"]
    return (*streams, *(_normal(128) / 8 + 1 for _ in range(4)), *_tables(4608, 128, dtype=torch.float32))


def _flux_ours(*tensors: Tensor, out: Any = None) -> Any:
    affine = [part for weight in tensors[6:10] for part in (weight, None)]
    arguments: list[Any] = [*tensors[:6], *affine, *tensors[10:]]
    return atb.norm_rope_concat(
        *arguments, norm_type=4, norm_added_type=4, rope_type=1, concat_order=1, eps=1e-6, out=out
    )


def _flux_plain(*tensors: Tensor) -> Any:
    q, k, v, text_q, text_k, text_v, q_weight, k_weight, text_q_weight, text_k_weight, sin, cos = tensors

    def prepare(image: Tensor, weight: Tensor, text: Tensor, text_weight: Tensor) -> Tensor:
        normed = [functional.rms_norm(x, (128,), w, 1e-6) for x, w in ((text, text_weight), (image, weight))]
        x = torch.cat(normed, 1).transpose(1, 2)
        even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
        return (x * cos + torch.stack([-odd, even], -1).flatten(3) * sin).to(x.dtype)

    # Left as transposed views, which torch's attention takes as they are.
    values = torch.cat([text_v, v], 1).transpose(1, 2)
    return prepare(q, q_weight, text_q, text_q_weight), prepare(k, k_weight, text_k, text_k_weight), values


def _rope_matrix(dense: bool) -> tuple[Tensor, ...]:
    y = (_normal(128, 128) / 11) if dense else rotation_matrix(44, 44, 40).bfloat16()
    return _normal(1, 24, 4096, 128), y, *_tables(1, 1, 4096, 128)


def _rope_matrix_plain(x: Tensor, y: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    return x * cos + (x @ y) * sin


def _trig_plain(x: Tensor) -> Any:
    return x.sin(), x.cos(), x.tan()


def _pad() -> tuple[Tensor, ...]:
    lengths = torch.randint(1, 64, (64,), dtype=torch.int32)
    return _normal(int(lengths.sum()), _HIDDEN), lengths


def _add_norm(tokens: int) -> tuple[Tensor, ...]:
    return _normal(tokens, _HIDDEN), _normal(tokens, _HIDDEN), _normal(_HIDDEN) / 8 + 1


def _add_norm_ours(x: Tensor, residual: Tensor, gamma: Tensor, out: Any = None) -> Any:
    return atb.rms_norm(x, gamma, 1e-6, residual=residual, out=out)


def _add_norm_plain(x: Tensor, residual: Tensor, gamma: Tensor) -> Any:
    total = x + residual
    return functional.rms_norm(total, gamma.shape, gamma, 1e-6), total


def _rope(tokens: int) -> tuple[Tensor, ...]:
    return _normal(tokens, _HEADS, _WIDTH), _normal(tokens, _KV_HEADS, _WIDTH), *_tables(tokens, 1, _WIDTH)


def _rope_plain(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    half = _WIDTH // 2
    return tuple(x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin for x in (q, k))


def _swiglu(tokens: int) -> tuple[Tensor, ...]:
    return (_normal(tokens, 2 * _INNER),)


def _swiglu_plain(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def workloads() -> Iterator[Workload]:
    yield Workload("NormRopeConcat, Flux", _flux, _flux_ours, _flux_plain)
    yield Workload("RopeMatrix, usual y", partial(_rope_matrix, False), atb.rope_matrix, _rope_matrix_plain)
    yield Workload("RopeMatrix, dense y", partial(_rope_matrix, True), atb.rope_matrix, _rope_matrix_plain)
    yield Workload("Trig, normal values", lambda: (torch.randn(2**22),), atb.trig, _trig_plain)
    yield Workload("Trig, values up to 1e5", lambda: (torch.rand(2**22) * 1e5,), atb.trig, _trig_plain)
    yield Workload(
        "ColwiseMul",
        lambda: (_normal(2048, 2048, dtype=torch.complex64), _normal(2048, dtype=torch.complex64)),
        atb.colwise_mul,
        lambda mat, vec: vec[:, None] * mat,
    )
    yield Workload("Pad", _pad, atb.pad, lambda x, lengths: x[lengths.cumsum(0) - 1], traffic=2 * 64 * _HIDDEN * 2)
    for tokens in (1, 64, 4096):
        size = f"{tokens} token{'s' * (tokens > 1)}"
        yield Workload(f"add + RmsNorm, {size}", partial(_add_norm, tokens), _add_norm_ours, _add_norm_plain)
        yield Workload(f"Rope, {size}", partial(_rope, tokens), atb.rope, _rope_plain)
        yield Workload(f"SwiGLU, {size}", partial(_swiglu, tokens), atb.swiglu, _swiglu_plain)
