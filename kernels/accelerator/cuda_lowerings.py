"""Launches that CUDA runs as other kernels than the CPU. These need atomics or gathered tiles, which Ascend lacks."""

from collections.abc import Callable, Mapping
from typing import Any

from atb_py.kernels.accelerator.own_products import coded_views
from atb_py.kernels.lowering import Lowering
from atb_py.tiling.base.spec import FLOATS, DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.elementwise.elementwise import ElementwiseTiling, Instruction, Opcode
from atb_py.tiling.linear.coded_rows import CodedRowsTiling
from atb_py.tiling.linear.embedding import EmbeddingTiling
from atb_py.tiling.movement.scatter import ScatterTiling
from atb_py.tiling.movement.scatter_rows import ScatterRowsTiling
from atb_py.tiling.sampling.ranked_draw import RankedDrawTiling
from atb_py.tiling.sampling.shortlist import ShortlistTiling
from atb_py.tiling.sampling.topk_topp_sampling import TopkToppSamplingTiling


def _embedding(emit: Lowering, tiling: EmbeddingTiling) -> bool:
    if not tiling.format.span:
        return False
    assert isinstance(tiling.panels, View)
    fields: dict[str, Any] = _fields(tiling, "indices out format decoding")
    fields |= coded_views(emit, tiling.panels, (1, tiling.rows, tiling.out.shape[1]), tiling.format, tiling.decoding)
    emit.launch(CodedRowsTiling(**fields))
    return True


def _scatter_rows(emit: Lowering, tiling: ScatterRowsTiling) -> bool:
    """Sums in fewer than 32 bits are made in a wider copy, so that they are rounded once."""
    target, fields = tiling.target, _fields(tiling, "indices updates alpha valid")
    if not tiling.adds:
        owners = emit.temporary(TensorSpec(target.shape[:2], DType.INT64))
        _each(emit, Opcode.CONSTANT, owners, owners)
        emit.launch(ScatterTiling(target=target, owners=owners, **fields))
        return True
    wide = DType.FLOAT32 if target.dtype in FLOATS else DType.INT32
    sums = target if target.dtype.itemsize >= wide.itemsize else emit.temporary(TensorSpec(target.shape, wide))
    if tiling.clears or sums is not target:
        _each(emit, Opcode.CONSTANT if tiling.clears else Opcode.COPY, target, sums)
    emit.launch(ScatterTiling(target=sums, **fields))
    if sums is not target:
        _each(emit, Opcode.COPY, sums, target)
    return True


def _each(emit: Lowering, opcode: Opcode, x: TensorSpec, out: TensorSpec) -> None:
    """A COPY converts x, and a CONSTANT gives zeros."""
    emit.launch(ElementwiseTiling(out=out, inputs=(x,), program=(Instruction(opcode),), integers=x.dtype not in FLOATS))


def _topk_topp_sampling(emit: Lowering, tiling: TopkToppSamplingTiling) -> bool:
    shape = tiling.probs.shape
    keys, ids, tokens = (emit.temporary(TensorSpec(shape, DType.INT32)) for _ in range(3))
    ranked: dict[str, Any] = {"values": emit.temporary(TensorSpec(shape, DType.FLOAT32)), "tokens": tokens}
    ranked["counts"] = emit.temporary(TensorSpec((shape[0], 2), DType.INT32))
    emit.launch(ShortlistTiling(keys=keys, ids=ids, **ranked, **_fields(tiling, "probs k p topk")))
    fields = _fields(tiling, "p uniform noise token prob log_probs outside")
    emit.launch(RankedDrawTiling(keeps_ties=bool(tiling.k), **ranked, **fields))
    return True


def _fields(tiling: object, names: str) -> dict[str, Any]:
    return {name: getattr(tiling, name) for name in names.split()}


# In the form of `Vendor.lowerings`.
CUDA_LOWERINGS: Mapping[str, Callable[[Lowering, Any], bool]] = {
    EmbeddingTiling.kernel: _embedding,
    ScatterRowsTiling.kernel: _scatter_rows,
    TopkToppSamplingTiling.kernel: _topk_topp_sampling,
}
