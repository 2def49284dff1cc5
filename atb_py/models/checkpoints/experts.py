"""Experts' weights: the graph takes a layer's as two tensors, and most checkpoints hold each matrix apart."""

from collections.abc import Container, Mapping

from atb_py.tiling.base.spec import Shape

# What a family's files call an expert's matrices in each of the two tensors.
_STORED = {
    "mixtral": {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
    "qwen3_moe": {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
}


def stored_pieces(family: str, name: str, shape: Shape, found: Container[str]) -> Mapping[str, Shape]:
    """The checkpoint's tensors that make up a weight when they are laid end to end. Mostly that is just itself."""
    prefix, _, last = name.rpartition(".")
    if name in found or not (parts := _STORED.get(family, {}).get(last)):
        return {name: shape}
    experts, rows, depth = shape
    return {f"{prefix}.{e}.{part}.weight": (rows // len(parts), depth) for e in range(experts) for part in parts}
