"""Experts' weights: the graph takes a layer's as two tensors, and most checkpoints hold each matrix apart."""

from collections.abc import Container, Mapping

from atb_py.tiling.base.spec import Shape

# What a family's files call the block, and an expert's matrices in each of the two tensors.
_STORED = {
    "mixtral": ("block_sparse_moe", {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}),
    "qwen3_moe": ("mlp", {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}),
}


def stored_pieces(family: str, name: str, shape: Shape, found: Container[str]) -> Mapping[str, Shape]:
    """The checkpoint's tensors that make up a weight when they are laid end to end. Mostly that is just itself."""
    if name in found or family not in _STORED:
        return {name: shape}
    block, matrices = _STORED[family]
    name = name.replace(".mlp.", f".{block}.")
    prefix, _, last = name.rpartition(".")
    if name in found or last not in matrices:
        return {name: shape}
    experts, rows, depth = shape
    parts = matrices[last]
    return {f"{prefix}.{e}.{part}.weight": (rows // len(parts), depth) for e in range(experts) for part in parts}
