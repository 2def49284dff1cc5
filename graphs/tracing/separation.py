"""In ATB, what Slice, Split or Transpose gives is a new tensor. Here it is a view, unless a write would show that."""

from collections.abc import Callable, Sequence
from typing import Any

from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.tracing.traced import Traced, value_of
from atb_py.graphs.tracing.tracer import current_tracer
from atb_py.ops.movement.copy import Copy


class Separation:
    """Copies each such result while a graph is traced, and takes back the copies that no write makes necessary."""

    def __init__(self) -> None:
        self._tracer = current_tracer.get()
        self._first_write = len(self._tracer.written)
        self._copies: list[Node] = []

    def apart(self, name: str, inputs: Sequence[Any], record: Callable[[], Sequence[Any]]) -> list[Traced]:
        """The results of `record`, each in memory of its own. An input that it writes in place stays itself."""
        tracer, first_write = self._tracer, len(self._tracer.written)
        results = [value_of(tracer, result) for result in record()]
        given = {x.value for x in inputs if isinstance(x, Traced)}
        for i, result in enumerate(results):
            if (result in given or result.root is not result) and result.root not in tracer.written[first_write:]:
                [results[i]] = tracer.emit(Copy(), [result], name)
                self._copies += filter(None, [results[i].producer])
        return [Traced(tracer, result) for result in results]

    def drop_needless_copies(self, outputs: Sequence[Any]) -> list[Traced]:
        tracer, written = self._tracer, set(self._tracer.written[self._first_write :])
        needless = [node for node in self._copies if written.isdisjoint([node.given[0].root, *node.outputs])]
        sources: dict[Value, Value] = {}
        for node in needless:
            [source], [copy] = node.given, node.outputs
            sources[copy] = source
            tracer.graph.redirect(copy, source)
            tracer.graph.remove(node)
        values = [value_of(tracer, output) for output in outputs]
        return [Traced(tracer, sources.get(value, value)) for value in values]
