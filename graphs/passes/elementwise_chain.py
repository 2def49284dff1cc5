"""Any chain or tree of element-wise nodes becomes one program, and so one launch."""

from collections.abc import Sequence

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.matching import op_of
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.ops.elementwise.elementwise import TESTS, Elementwise, ProgramWriter
from atb_py.tiling.base.spec import FLOATS, DType
from atb_py.tiling.base.view import is_unit
from atb_py.tiling.elementwise.elementwise import MAX_INPUTS, MAX_INSTRUCTIONS, Instruction, Opcode

_COSTLY = frozenset(Opcode(code) for code in range(Opcode.SQRT, Opcode.LOG1P + 1)) - {Opcode.RELU}


@rule("element-wise chain", Elementwise, backwards=True)
def elementwise_chain(root: Node, rewrite: Rewrite) -> None:
    group = _gather(root)
    if len(group) == 1:
        return
    rewrite.take(*group)
    inputs = _inputs(group)
    op = Elementwise(len(inputs), joined_program(group[::-1], inputs), root.outputs[0].dtype, floating=on_floats(root))
    rewrite.replace(root.outputs, rewrite.emit(op, *inputs))


def joined_program(nodes: Sequence[Node], inputs: Sequence[Value]) -> tuple[Instruction, ...]:
    """One program for element-wise nodes, each of which comes after its producers."""
    registers = {value: i for i, value in enumerate(inputs)}
    writer = ProgramWriter(len(inputs))
    for node in nodes:
        registers[node.outputs[0]] = writer.apply(op_of(node, Elementwise), *(registers[x] for x in node.given))
    return writer.program


def on_floats(node: Node) -> bool:
    floats = any(value.dtype in FLOATS for value in node.given)
    return isinstance(node.op, Elementwise) and not node.op.on_integers(floats)


def gives_flags(node: Node) -> bool:
    """Whether its booleans are 0 or 1 in a register too. A cast's become that only as they are stored."""
    return node.outputs[0].dtype == DType.BOOL and op_of(node, Elementwise).program[-1].opcode in TESTS


def _stays_in_a_register(node: Node, root: Node) -> bool:
    """Whether the root's kind of register holds the node's result just as its own dtype would."""
    if not isinstance(node.op, Elementwise) or on_floats(node) != on_floats(root):
        return False
    dtype = node.outputs[0].dtype
    return gives_flags(node) or (dtype in FLOATS if on_floats(root) else dtype == DType.INT64)


def _gather(root: Node) -> list[Node]:
    """The root and the producers that only the group reads, each after all of its users."""
    group, members = [root], {root}
    length = len(op_of(root, Elementwise).program)
    for member in group:
        for value in member.given:
            node = value.producer
            if not node or node in members or not _stays_in_a_register(node, root):
                continue
            if value.is_output or not members.issuperset(value.users) or _would_repeat_work(node, root):
                continue
            grown = length + len(op_of(node, Elementwise).program)
            if grown <= MAX_INSTRUCTIONS and len(_inputs([*group, node])) <= MAX_INPUTS:
                group.append(node)
                members.add(node)
                length = grown
    return group


def _inputs(group: Sequence[Node]) -> list[Value]:
    members = set(group)
    return list({value: None for node in group for value in node.given if value.producer not in members})


def _would_repeat_work(node: Node, root: Node) -> bool:
    """A costly function of a small tensor is better done once than for each element that it is broadcast to."""
    axes = [sum(not is_unit(size) for size in n.outputs[0].shape) for n in (node, root)]
    # The ranks tell even in a batch of one, which must round where larger batches do.
    smaller = axes[0] < axes[1] or node.outputs[0].spec.rank < root.outputs[0].spec.rank
    return smaller and any(i.opcode in _COSTLY for i in op_of(node, Elementwise).program)
