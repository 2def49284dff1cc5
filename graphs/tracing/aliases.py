"""Which traced tensors would share memory in eager torch. It matters only where torch code writes in place.

Whether `reshape` or `contiguous` copies depends on torch's strides, which are not ours. Both are traced as views, and
only if their memory turns out to be written are those strides worked out.
"""

import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, cast

import torch

from atb_py.errors import AtbError
from atb_py.graphs.ir.graph import Graph, Node, Value
from atb_py.ops.base.op import ViewOp
from atb_py.ops.movement.copy import Copy
from atb_py.ops.movement.reshape import Reshape
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.view import View

_DOUBT = "a write in place cannot be traced here, as torch may or may not share this memory with {}; add .clone()"


class Aliases:
    def __init__(self) -> None:
        self.written: list[Value] = []  # by torch code
        self.sources: dict[Value, Sequence[Value] | None] = {}  # whose layouts a result's follows; None if unknown
        self._handles = defaultdict[Value, list[weakref.ref[Any]]](list)
        self._may_copy: dict[Value, torch.memory_format | None] = {}
        self._loose: dict[Value, str] = {}

    def note_handle(self, value: Value, traced: object) -> None:
        self._handles[value.root].append(weakref.ref(traced))

    def note_may_copy(self, result: Value, wanted: torch.memory_format | None = None) -> None:
        """A reshape or, with the format that it wants, `contiguous`."""
        self._may_copy[result] = wanted

    def note_loose_view(self, name: str, *values: Value) -> None:
        """Torch gave a view where the graph has a copy."""
        self._loose.update(dict.fromkeys((value.root for value in values), name))

    def is_sole(self, value: Value, traced: object) -> bool:
        """Whether nothing else can see a write to it, so that `x += y` means `x = x + y`."""
        root = value.root
        holders: list[Any] = [handle() for handle in self._handles[root]]
        others = (x for x in holders if x is not None and x is not traced and x.value.root is root)
        return bool(root.producer) and root not in self._loose and next(others, None) is None

    def settle(self, graph: Graph, given: Mapping[Value, TensorSpec]) -> None:
        """Copies where torch would have. `given` has the layouts of the inputs and of the captured tensors."""
        written = {value.root for value in self.written}
        for root in written & self._loose.keys():
            raise AtbError(_DOUBT.format(f"the result of {self._loose[root]}"))
        doubtful = {value for value in self._may_copy if value.root in written}
        layouts: dict[Value, View | None] = {value: View(spec, None) for value, spec in given.items()}
        for node in graph.nodes() if doubtful else ():
            known = [layouts.get(value, View(value.spec, None)) for value in node.given]
            if not isinstance(node.op, ViewOp):
                layouts.update({value: self._fresh_layout(value, layouts) for value in node.outputs})
                continue
            [x], [result] = known, node.outputs
            layouts[result] = shared = x and self._shared_layout(node, x)
            if result in doubtful and not x:
                raise AtbError(_DOUBT.format(f"the result of {node.name}"))
            if x and not shared and result in self._may_copy:
                layouts[result] = View(result.spec, None)
                if result in doubtful:
                    _copy_before(graph, node)

    def _fresh_layout(self, value: Value, layouts: Mapping[Value, View | None]) -> View | None:
        """Torch lays a result out in the order of its operands."""
        sources = self.sources.get(value, ())
        ordered = sources is not None and all(_is_ordered(layouts.get(x, x.spec)) for x in sources)
        return View(value.spec, None) if ordered else None

    def _shared_layout(self, node: Node, x: View) -> View | None:
        [result] = node.outputs
        if wanted := self._may_copy.get(result):
            return x if wanted == torch.contiguous_format and x.is_dense else None
        if isinstance(node.op, Reshape):
            return x.reshaped(result.shape)
        return cast(ViewOp, node.op).restride(x)


def _is_ordered(layout: TensorSpec | None) -> bool:
    if layout is None:
        return False
    strides = [stride for size, stride in zip(layout.shape, layout.strides, strict=True) if size != 1 and stride != 0]
    return all(outer >= inner for outer, inner in pairwise(strides))


def _copy_before(graph: Graph, node: Node) -> None:
    [x], [result] = node.given, node.outputs
    copy = Node(Copy(), [x], node.name)
    view = Node(node.op, copy.outputs, node.name)
    for new in (copy, view):
        new.rank, new.serial = node.rank, node.serial
        graph.add(new)
    graph.redirect(result, view.outputs[0])
    graph.remove(node)
