"""Kernels whose block is one token, which they walk in tiles of whole heads."""

from atb_py.tiling.accelerator.tiles import alignment, capacity, decided, padded, tile
from atb_py.tiling.attention.reshape_and_cache import ReshapeAndCacheTiling
from atb_py.tiling.attention.rope import RopeTiling
from atb_py.tiling.base.heads import HeadNorm
from atb_py.tiling.base.platform import Platform, power_of_two
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Tiling
from atb_py.tiling.norm_rope_concat import NormRopeConcatTiling


@tile.register
def _rope(tiling: RopeTiling, platform: Platform) -> Tiling:
    shape = _head_tile(platform, tiling.q, tiling.k, tiling.v)
    tensors = (tiling.q, tiling.k, tiling.v, tiling.cos, tiling.sin, tiling.key_cache, tiling.value_cache)
    rotation = _rotation(platform, tiling.rotary_chunk)
    return decided(tiling, tiling.q.shape[0], **shape, ALIGN=alignment(platform, *tensors), **rotation)


@tile.register
def _reshape_and_cache(tiling: ReshapeAndCacheTiling, platform: Platform) -> Tiling:
    align = alignment(platform, tiling.key, tiling.value, tiling.key_cache, tiling.value_cache)
    return decided(tiling, tiling.key.shape[0], **_head_tile(platform, tiling.key, tiling.value), ALIGN=align)


@tile.register
def _norm_rope_concat(tiling: NormRopeConcatTiling, platform: Platform) -> Tiling:
    return decided(
        tiling,
        max(stream.shape[0] * stream.shape[1] for stream in tiling.streams if stream),
        **_head_tile(platform, *tiling.streams),
        ALIGN=alignment(platform, *tiling.streams, tiling.sin, tiling.cos),
        **_rotation(platform, tiling.rotary_chunk),
        **_norm("", tiling.norm),
        **_norm("ENCODER_", tiling.encoder_norm),
    )


def _rotation(platform: Platform, chunk: int) -> dict[str, int]:
    """CUDA swaps chunks of a power of two by reshaping. Ascend cannot align the buffers of that form."""
    return {"CHUNK": chunk, "GATHER": platform.kind == "npu" or chunk != power_of_two(chunk)}


def _norm(prefix: str, norm: HeadNorm) -> dict[str, object]:
    return {f"{prefix}NORM": norm.kind.name, f"{prefix}ACROSS": norm.across_heads}


def _head_tile(platform: Platform, *specs: TensorSpec | None) -> dict[str, int]:
    """For tensors that end in [heads, width]."""
    heads, width = (max(spec.shape[axis] for spec in specs if spec) for axis in (-2, -1))
    columns = padded(platform, max(width, 2))
    return {"HEADS": min(power_of_two(heads), max(capacity(platform, arrays=24) // columns, 1)), "COLUMNS": columns}
