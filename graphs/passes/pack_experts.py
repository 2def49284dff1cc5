"""Constant experts are packed as other weights are, one expert after another."""

from functools import partial

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import op_of
from atb_py.graphs.passes.packing import int8_scales, pack_experts
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.experts.grouped_linear import GroupedLinear, PackedGroupedLinear
from atb_py.ops.linear.quantize import Quantize
from atb_py.tiling.base.spec import Q16_GROUP


def _pack(node: Node, rewrite: Rewrite, *, int8: bool) -> None:
    x, weight, experts = node.given
    if not (weight.constant and weight.spec.numel):
        return
    swiglu, depth, [out] = op_of(node, GroupedLinear).swiglu, weight.shape[2], node.outputs
    int8 = int8 and depth % Q16_GROUP == 0
    panels = Value.of(pack_experts(weight.constant, swiglu=swiglu, int8=int8))
    scales = Value.of(int8_scales(weight.constant)) if int8 else None
    [x] = rewrite.emit(Quantize(), x) if int8 else [x]
    op = PackedGroupedLinear(out.shape[2], depth, out.dtype, swiglu)
    rewrite.replace([out], rewrite.emit(op, x, panels, scales, experts))


packed_experts = rule("packed experts", GroupedLinear)(partial(_pack, int8=False))
int8_experts = rule("int8 experts", GroupedLinear)(partial(_pack, int8=True))
