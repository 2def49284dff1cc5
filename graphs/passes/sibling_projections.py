"""Projections of one input, such as Q, K and V, become one, and their results views of its result."""

from atb_py.graphs.ir.graph import Node
from atb_py.graphs.passes.rewriting import Rewrite, rule
from atb_py.graphs.passes.stacking import is_plain_linear, stack_projections
from atb_py.kernels.coded import Coding
from atb_py.ops.linear.linear import Linear
from atb_py.ops.movement.slice import Narrow


@rule("sibling projections", Linear)
def sibling_projections(node: Node, rewrite: Rewrite) -> None:
    x = node.given[0]
    readers = (
        user for user in x.users if is_plain_linear(user) and user.given[0] is x and _coding(user) == _coding(node)
    )
    first = next(readers, None)
    # Weights given at the call cannot be joined, and it is enough that the first sibling says so.
    if first is None or (first is not node and not node.given[1].constant):
        return
    siblings = [first, *readers]
    if len(siblings) < 2 or node not in siblings:
        return
    constant = [sibling for sibling in siblings if all(value.constant for value in sibling.given[1:])]
    siblings = constant if len(constant) > 1 and node in constant else siblings
    siblings.sort(key=lambda sibling: (sibling.rank, sibling.serial))
    rewrite.take(*siblings)
    [joined] = rewrite.emit(Linear(), x, *stack_projections(siblings))
    start = 0
    for sibling in siblings:
        size = sibling.outputs[0].shape[-1]
        rewrite.replace(sibling.outputs, rewrite.emit(Narrow(x.spec.rank - 1, start, size), joined))
        start += size


def _coding(linear: Node) -> Coding | None:
    """A file may hold V in more bits than Q and K."""
    weight = linear.given[1].constant
    return weight.coding if weight else None
