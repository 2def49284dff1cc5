"""The least time that a launch could take: its bytes at the memory's speed, or its arithmetic at the cores'."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from atb_py.tiling.attention.attention import AttentionTiling
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Tiling
from atb_py.tiling.linear.linear import LinearTiling

_PROBE_BYTES = (1 << 20, 256 << 20)
_PROBE_SIDE = 768


class Work(NamedTuple):
    nbytes: int
    flops: int = 0  # of matrix products; other arithmetic is taken to be free


class Machine(NamedTuple):
    bytes_per_second: float
    flops_per_second: float

    def floor(self, work: Work) -> float:
        return max(work.nbytes / self.bytes_per_second, work.flops / self.flops_per_second)


def seconds(device: torch.device, function: Callable[..., object], *arguments: object) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    function(*arguments)
    synchronize()
    return time.perf_counter() - start


def measure_machine(device: torch.device, footprint: int) -> Machine:
    """By torch's own sum and fp32 product. The sum reads as much as the plan does, so that caches help it as much."""
    data = torch.ones(min(max(footprint, _PROBE_BYTES[0]), _PROBE_BYTES[1]) // 4, dtype=torch.float32, device=device)
    matrix = data.new_ones(_PROBE_SIDE, _PROBE_SIDE)
    read = min(seconds(device, data.sum) for _ in range(7))
    product = min(seconds(device, matrix.mm, matrix) for _ in range(7))
    return Machine(data.nbytes / read, 2 * _PROBE_SIDE**3 / product)


def work_of(tiling: Tiling, operands: Mapping[str, torch.Tensor]) -> Work:
    """`operands` has each tensor that the launch was given, by its field's name."""
    sizes = {name: min(x.nbytes, TensorSpec(x.shape, x.dtype, x.stride()).extent) for name, x in operands.items()}
    if isinstance(tiling, AttentionTiling):
        return _attention_work(tiling, operands, sum(sizes.values()) - sizes["k"] - sizes["v"])
    if isinstance(tiling, LinearTiling):
        if tiling.format.has_escapes:  # its spec has room for more escapes than there are
            sizes["weight"] = (
                tiling.matrices * tiling.groups * (1 + tiling.gated) * tiling.format.panel_bytes(tiling.depth)
            )
        if tiling.experts:
            sizes["weight"] = sizes["weight"] // max(tiling.matrices, 1) * len(operands["experts"].unique())
        return Work(sum(sizes.values()), 2 * products_of(tiling))
    if any(operand.indices and operand.spec for operand in tiling.operands()):
        # Indices pick a part of a table or a cache. All that surely moves is as much as comes out, or goes in.
        moved = sizes.get("out") or next(iter(sizes.values()))
        return Work(sum(size for size in sizes.values() if size <= moved))
    return Work(sum(sizes.values()))


def products_of(tiling: LinearTiling) -> int:
    return tiling.x.shape[0] * tiling.x.shape[1] * tiling.out.shape[2] * (1 + tiling.gated) * tiling.depth


def _attention_work(tiling: AttentionTiling, operands: Mapping[str, torch.Tensor], other_bytes: int) -> Work:
    batch, tokens, heads, width = tiling.q.shape
    _, length, kv_heads, value_width = tiling.v.shape
    queries, keys = [tokens] * batch, [length] * batch
    if "kv_lens" in operands:
        keys = operands["kv_lens"].tolist()
        queries = operands["q_lens"].tolist() if "q_lens" in operands else [1] * len(keys)
    if "query_start_loc" in operands:
        queries = operands["query_start_loc"].long().diff().tolist()

    pairs = read = 0
    for q, k in zip(queries, keys, strict=True):
        window, after = tiling.scoring.window or k, tiling.scoring.window_after
        seen = (max(min(n + after, k) - max(n - window, 0), 0) for n in range(k - q + 1, k + 1))
        pairs += sum(seen) if tiling.scoring.causal else q * k
        read += min(window + q - 1, k) if q else 0
    both = width + value_width
    return Work(other_bytes + read * kv_heads * both * tiling.v.dtype.itemsize, 2 * pairs * heads * both)
