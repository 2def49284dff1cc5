"""Pad moves above the row-wise ops that lead to it, so that they run on the chosen rows alone.

In a decoder, that spares the last layer's projections for all but one token of each sequence.
"""

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.ir.sizes import are_same
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.linear.linear import Linear
from atb_py.ops.movement.reshape import Reshape
from atb_py.ops.norms.rms_norm import RmsNorm
from atb_py.ops.pad import Pad
from atb_py.tiling.base.view import is_unit

_BY_ROW = ("x", "residual")


@rule("Pad before the row-wise ops", Pad)
def pad_first(pad: Node, rewrite: Rewrite) -> None:
    x, *lengths = pad.inputs
    assert x
    group = _gather(pad)
    if all(isinstance(node.op, Reshape) for node in group):
        return
    rewrite.take(*group)
    chosen: dict[Value, Value] = {}

    def rows_of(value: Value) -> Value:
        if value not in chosen:
            [matrix] = rewrite.emit(Reshape((value.shape[0], value.shape[-1])), value)
            [chosen[value]] = rewrite.emit(pad.op, matrix, *lengths)
        return chosen[value]

    for node in reversed(group):
        if isinstance(node.op, Reshape):
            chosen[node.outputs[0]] = rows_of(node.given[0])
            continue
        inputs = [rows_of(value) if value and name in _BY_ROW else value for name, value in _named(node)]
        chosen.update(zip(node.outputs, rewrite.emit(node.op, *inputs), strict=True))
    rewrite.replace(pad.outputs, [chosen[x]])


def _named(node: Node) -> list[tuple[str, Value | None]]:
    return list(zip(node.op.input_names, node.inputs, strict=True))


def _gather(pad: Node) -> list[Node]:
    """The row-wise producers whose rows only the group reads, each after all of its users."""
    members, waiting = {pad: None}, pad.given[:1]
    for value in waiting:
        node = value.producer
        if node and node not in members and _keeps_zero_rows(node) and _only_rows_of(members, node):
            members[node] = None
            waiting += [given for name, given in _named(node) if given and name in _BY_ROW]
    return list(members)[1:]


def _only_rows_of(members: dict[Node, None], node: Node) -> bool:
    def reads_rows(user: Node, value: Value) -> bool:
        names = [name for name, given in _named(user) if given is value]
        return user in members and all(name in (*_BY_ROW, "tmp_out") for name in names)

    return all(not v.is_output and all(reads_rows(user, v) for user in v.users) for v in node.outputs)


def _is_matrix(value: Value) -> bool:
    return value.spec.rank > 1 and all(map(is_unit, value.shape[1:-1]))


def _keeps_zero_rows(node: Node) -> bool:
    """Pad gives an empty sequence zeros, which must still be zeros at the end."""
    if isinstance(node.op, Reshape):
        return _is_matrix(x := node.given[0]) and are_same(x.shape[-1:], node.outputs[0].shape[-1:])
    if not isinstance(node.op, Linear | RmsNorm) or node.input("bias") or not _is_matrix(node.given[0]):
        return False
    if isinstance(node.op, Linear):
        return node.given[1].spec.rank == 2 and node.op.keeps_zeros
    gamma = node.input("gamma")
    return node.op.eps > 1e-30 and not node.op.keep_rstd and (not gamma or gamma.spec.rank == 1)
