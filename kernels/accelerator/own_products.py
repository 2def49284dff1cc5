"""Lowers the products that no library has to our own kernel: those by experts, and those by a quantized weight."""

from typing import Any

from atb_py.kernels.lowering import Lowering
from atb_py.tiling.base.platform import ceil_div
from atb_py.tiling.base.spec import FLOATS, DType, Shape, TensorSpec
from atb_py.tiling.base.struct import changed
from atb_py.tiling.base.view import View
from atb_py.tiling.experts.expert_tiles import ExpertTilesTiling
from atb_py.tiling.factors import Decoding
from atb_py.tiling.formats import PANEL, Format
from atb_py.tiling.linear.linear import LinearTiling
from atb_py.tiling.linear.product import ProductTiling
from atb_py.tiling.linear.weight_fields import planes

_SHARED = ("x", "bias", "residual", "out", "format", "decoding", "activation", "gated")
_KNOWN = (*_SHARED, "weight", "scales", "experts", "depth", "matrices", "fast")
_PLANES = ("weight", "scales", "fine_scales", "mins", "fine_mins")


def needs_own_product(tiling: LinearTiling) -> bool:
    special = tiling.experts or tiling.scales or tiling.format
    return bool(special and tiling.matrices) and tiling.x.dtype in FLOATS and tiling.sets_only(_KNOWN)


def lower_own_product(emit: Lowering, tiling: LinearTiling) -> None:
    fields: dict[str, Any] = {name: getattr(tiling, name) for name in _SHARED} | _weight(emit, tiling)
    if tiling.experts:
        fields["order"], fields["tiles"] = emit.once(_sort_choices, tiling.experts, tiling.matrices)
    product = ProductTiling(column_scales=tiling.scales, **fields)
    for few in (True, False):
        emit.launch(changed(product, few=few))


def _sort_choices(emit: Lowering, experts: View, matrices: int) -> list[View]:
    order, tiles = (emit.temporary(TensorSpec((experts.numel, *rest), DType.INT32)) for rest in ((), (3,)))
    emit.launch(ExpertTilesTiling(experts=experts, order=order, tiles=tiles, matrices=matrices))
    return [order, tiles]


def _weight(emit: Lowering, tiling: LinearTiling) -> dict[str, View]:
    weight, format, matrices = tiling.weight, tiling.format, tiling.matrices
    assert isinstance(weight, View)
    rows = tiling.out.shape[2] * (1 + tiling.gated)
    if not format:
        return {"weight": weight}
    if not format.span:
        size = format.panel_bytes(tiling.depth) // weight.dtype.itemsize
        return {"weight": emit.reshape(weight, matrices, ceil_div(rows, PANEL), size)}
    return coded_views(emit, weight, (matrices, rows, tiling.depth), format, tiling.decoding)


def coded_views(emit: Lowering, packed: View, shape: Shape, format: Format, decoding: Decoding) -> dict[str, View]:
    """The codes and the factors within a packed weight's bytes, under their names in WeightFields."""
    (matrices, rows, depth), views = shape, {}
    for name, plane in zip(_PLANES, planes(matrices * rows, depth, format, decoding), strict=True):
        if plane:
            spec, start = plane
            views[name] = View(spec, packed.buffer, (packed.offset + start) // spec.dtype.itemsize)
    return views | {"weight": emit.reshape(views["weight"], matrices, rows, views["weight"].shape[1])}
