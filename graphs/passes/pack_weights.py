"""Constant weights are packed ahead of time, as the device's products want them."""

import warnings
from functools import partial

from atb_py.graphs.ir.constants import CodedConstant, Constant, derive, derive_from_codes
from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.rewriting import Rewrite, Rule
from atb_py.kernels.backend import Backend
from atb_py.kernels.packing import Derived, Packing, Wishes
from atb_py.ops.elementwise.elementwise import cast
from atb_py.ops.experts.grouped_linear import GroupedLinear
from atb_py.ops.linear.linear import Linear
from atb_py.ops.linear.packed_linear import Embedding, PackedLinear
from atb_py.ops.linear.projection import Projection
from atb_py.ops.movement.gather import Gather
from atb_py.tiling.base.spec import FLOATS, DType


def projections(backend: Backend, wishes: Wishes) -> list[Rule]:
    propose, kind = partial(_pack, backend, wishes), f"int{wishes.bits}" if wishes.bits else "packed"
    return [Rule(f"{kind} weight", Linear, propose), Rule(f"{kind} experts", GroupedLinear, propose)]


def embedding(backend: Backend, wishes: Wishes) -> Rule:
    """Reading rows out of panels lets an embedding and a tied output head share their memory."""
    # Beside an int8 head the table is never streamed, and the head is made from it faster if it is not compressed.
    # With 4 bits, a table of 16 would be a large part of the whole.
    own = wishes if wishes.bits == 4 else Wishes(compress=wishes.compress and not wishes.bits)
    return Rule("embedding from the packed weight", Gather, partial(_embed, backend, own))


def _packable(value: Value, rank: int) -> Constant | None:
    return value.constant if value.spec.rank == rank and value.dtype in FLOATS and value.spec.numel else None


def _packing(backend: Backend, weight: Constant, x: DType, wishes: Wishes, *, gated: bool) -> Packing | None:
    if not weight.coding:
        return backend.packing(weight.spec, x, wishes._replace(least_bits=weight.least_bits), gated=gated)
    if packing := backend.coded_packing(weight.spec, weight.coding, x, gated=gated):
        return packing
    warnings.warn(
        f"atb-py: {backend.description} holds a quantized weight widened, as {weight.spec.dtype}", stacklevel=1
    )
    return backend.packing(weight.spec, x, wishes._replace(bits=0), gated=gated)


def _value(source: Constant, packing: Packing, derived: Derived) -> Value:
    if isinstance(source, CodedConstant) and packing.decoding.factors.scales:
        return Value.of(derive_from_codes(derived.key, source, derived.spec, derived.compute))
    undo = derived.undo
    constant = derive(derived.key, [source], derived.spec, derived.compute, undo and (lambda data, _: undo(data)))
    constant.opaque = derived.opaque
    return Value.of(constant)


def _pack(backend: Backend, wishes: Wishes, node: Node, rewrite: Rewrite) -> None:
    op, [out] = node.op, node.outputs
    assert isinstance(op, Projection)
    given = dict(zip(op.input_names, node.inputs, strict=True))
    x, weight = node.given[:2]
    constant = _packable(weight, 3 if given.get("experts") else 2)
    if not constant or not (packing := _packing(backend, constant, x.dtype, wishes, gated=op.gated)):
        return
    given["weight"], given["scales"] = (
        _value(constant, packing, packing.weight),
        packing.scales and _value(constant, packing, packing.scales),
    )
    packed = PackedLinear(
        op.name,
        weight.shape,
        packing.format,
        packing.decoding,
        out.dtype,
        op.activation,
        op.gated,
        wishes.fast,
        packing.rounds,
    )
    rewrite.replace([out], rewrite.emit(packed, *map(given.get, packed.inputs)))


def _embed(backend: Backend, wishes: Wishes, node: Node, rewrite: Rewrite) -> None:
    table, indices = node.given
    if node.op != Gather() or not (constant := _packable(table, 2)):
        return
    wishes = wishes if constant.least_bits else wishes._replace(bits=0)  # only a model knows what its table can bear
    if not (packing := _packing(backend, constant, DType.FLOAT32, wishes, gated=False)):
        return
    user = node.outputs[0].only_user
    if user and user.op == cast(DType.FLOAT32):
        rewrite.take(user)
    elif packing.format.span or (
        table.dtype == DType.FLOAT32 and any(isinstance(other.op, Linear) for other in table.users)
    ):
        user = node
    else:
        return
    rows, width = table.shape
    op = Embedding(rows, width, packing.format, packing.decoding)
    values, dtype = rewrite.emit(op, _value(constant, packing, packing.weight), indices), user.outputs[0].dtype
    rewrite.replace(user.outputs, values if dtype == DType.FLOAT32 else rewrite.emit(cast(dtype), *values))
