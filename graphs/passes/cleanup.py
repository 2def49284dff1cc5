"""Removes the nodes that need not run: dead ones, idle ones, repeated ones, and those of constants alone."""

from collections.abc import Hashable
from functools import partial

import torch

from atb_py.graphs.ir.constants import Undo, derive
from atb_py.graphs.ir.graph import Graph, Node, Value
from atb_py.graphs.ir.sizes import Size, are_same, is_static
from atb_py.graphs.passes.matching import op_of, scalar_of
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.ops.base.op import Op, ViewOp
from atb_py.ops.elementwise.elementwise import Elementwise
from atb_py.ops.movement.as_strided import Strided, Windows
from atb_py.ops.movement.copy import Copy
from atb_py.ops.movement.reshape import Expand, Reshape
from atb_py.ops.movement.slice import Narrow
from atb_py.ops.movement.transpose import Transpose
from atb_py.tiling.base.spec import FLOATS, DType
from atb_py.tiling.elementwise.elementwise import Opcode


def remove_dead(graph: Graph) -> None:
    for node in reversed(graph.nodes()):
        if not node.has_effects and not any(value.users or value.is_output for value in node.outputs):
            graph.remove(node)


def _is_function_of_inputs(node: Node) -> bool:
    return not node.has_effects and not any(value.root.is_written for value in node.given + node.outputs)


def remove_idle(graph: Graph) -> None:
    """Copies that no write makes necessary, products with 1, and views that end where they began."""
    for node in graph.nodes():
        if isinstance(node.op, Copy | ViewOp | Elementwise) and node.given and (source := _same_values(node)):
            graph.redirect(node.outputs[0], source)
            graph.remove(node)


def _same_values(node: Node) -> Value | None:
    x, [result], op = node.given[0], node.outputs, node.op
    if isinstance(op, Copy) or (scalar_of(node, Opcode.MUL) == 1 and result.dtype == x.dtype):
        return None if x.root.is_written or result.is_written else x
    earlier = x.producer if x.producer and type(x.producer.op) is type(op) else None
    if isinstance(op, Transpose):
        order = op.perm if not earlier else tuple(op_of(earlier, Transpose).perm[axis] for axis in op.perm)
        return (earlier or node).given[0] if order == tuple(range(len(order))) else None
    if isinstance(op, Reshape | Expand | Narrow):
        sources = [x, *(earlier.given if earlier and isinstance(op, Reshape) else ())]
        return next((source for source in sources if are_same(source.shape, result.shape)), None)
    return None


def remove_repeated(graph: Graph) -> None:
    seen: dict[Hashable, Node] = {}
    for node in filter(_is_function_of_inputs, graph.nodes()):
        first = seen.setdefault((node.op, *(value and (value.constant or value) for value in node.inputs)), node)
        if first is not node:
            for old, new in zip(node.outputs, first.outputs, strict=True):
                graph.redirect(old, new)
            graph.remove(node)


def fold_constants(graph: Graph) -> None:
    for node in filter(_is_foldable, graph.nodes()):
        sources = [value.constant for value in node.given if value.constant]
        places = tuple(value is not None for value in node.inputs)
        for i, output in enumerate(node.outputs):
            compute = partial(_compute, node.op, places, i, output.dtype)
            graph.redirect(
                output, Value.of(derive((node.op, places, i), sources, output.spec, compute, _undo(node.op)))
            )
        graph.remove(node)


def _is_foldable(node: Node) -> bool:
    # Slices and broadcasts are free as views, and would cost memory as constants. Indices are checked by kernels.
    if isinstance(node.op, Expand | Narrow | Strided | Windows) or not all(value.constant for value in node.given):
        return False
    if any(isinstance(attribute, Size) for attribute in vars(node.op).values()):
        return False
    unchecked = isinstance(node.op, Elementwise | ViewOp) or all(value.dtype in FLOATS for value in node.given)
    has_reference = type(node.op).reference is not Op.reference
    return unchecked and has_reference and _is_function_of_inputs(node) and all(is_static(v.spec) for v in node.outputs)


def _compute(op: Op, places: tuple[bool, ...], index: int, dtype: DType, *tensors: torch.Tensor) -> torch.Tensor:
    given = iter(tensors)
    with torch.autocast(tensors[0].device.type if tensors else "cpu", enabled=False):
        return op.reference(*(next(given) if place else None for place in places))[index].to(TORCH_DTYPES[dtype])


def _undo(op: Op) -> Undo | None:
    """A weight that is transposed on its way to being packed is still held only once."""
    if not isinstance(op, Transpose):
        return None
    return lambda tensor, _: tensor.movedim(tuple(range(len(op.perm))), op.perm)
