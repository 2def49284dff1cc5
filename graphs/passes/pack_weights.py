"""Constant weights are packed ahead of time, as the device's products want them."""

from functools import partial

from atb_py.graphs.ir.constants import Constant, derive
from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.rewriting import Rewrite, Rule
from atb_py.kernels.backend import Backend
from atb_py.kernels.packing import Derived, Wishes
from atb_py.ops.elementwise.elementwise import cast
from atb_py.ops.experts.grouped_linear import GroupedLinear
from atb_py.ops.linear.linear import Linear
from atb_py.ops.linear.packed_linear import Embedding, PackedLinear
from atb_py.ops.movement.gather import Gather
from atb_py.tiling.base.spec import FLOATS, DType


def projections(backend: Backend, wishes: Wishes) -> list[Rule]:
    propose, kind = partial(_pack, backend, wishes), "int8" if wishes.int8 else "packed"
    return [Rule(f"{kind} weight", Linear, propose), Rule(f"{kind} experts", GroupedLinear, propose)]


def embedding(backend: Backend, wishes: Wishes) -> Rule:
    """Reading rows out of panels lets an embedding and a tied output head share their memory."""
    # Beside an int8 head the table is never streamed, and the head is made from it faster if it is not compressed.
    exact = Wishes(compress=wishes.compress and not wishes.int8)
    return Rule("embedding from the packed weight", Gather, partial(_embed, backend, exact))


def _packable(value: Value, rank: int) -> Constant | None:
    return value.constant if value.spec.rank == rank and value.dtype in FLOATS and value.spec.numel else None


def _value(source: Constant, derived: Derived) -> Value:
    undo = derived.undo
    return Value.of(derive(derived.key, [source], derived.spec, derived.compute, undo and (lambda data, _: undo(data))))


def _pack(backend: Backend, wishes: Wishes, node: Node, rewrite: Rewrite) -> None:
    op, [out] = node.op, node.outputs
    assert isinstance(op, Linear | GroupedLinear)
    given = dict(zip(op.input_names, node.inputs, strict=True))
    x, weight = node.given[:2]
    constant = _packable(weight, 3 if given.get("experts") else 2)
    if not constant or not (packing := backend.packing(weight.spec, x.dtype, wishes, gated=op.gated)):
        return
    given["weight"], given["scales"] = (
        _value(constant, packing.weight),
        packing.scales and _value(constant, packing.scales),
    )
    packed = PackedLinear(op.name, weight.shape, packing.format, out.dtype, op.activation, op.gated, packing.rounds)
    rewrite.replace([out], rewrite.emit(packed, *map(given.get, packed.inputs)))


def _embed(backend: Backend, wishes: Wishes, node: Node, rewrite: Rewrite) -> None:
    table, indices = node.given
    if node.op != Gather() or not (constant := _packable(table, 2)):
        return
    if not (packing := backend.packing(table.spec, DType.FLOAT32, wishes, gated=False)):
        return
    user = node.outputs[0].only_user
    if user and user.op == cast(DType.FLOAT32):
        rewrite.take(user)
    elif table.dtype == DType.FLOAT32 and any(isinstance(other.op, Linear) for other in table.users):
        user = node
    else:
        return
    rows, width = table.shape
    op = Embedding(rows, width, packing.format)
    rewrite.replace(user.outputs, rewrite.emit(op, _value(constant, packing.weight), indices))
