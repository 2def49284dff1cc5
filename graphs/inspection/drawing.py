"""Draws a graph as SVG, laid out by Graphviz, with what repeats drawn once. Views cost nothing, and are left out."""

from collections.abc import Hashable, Sequence
from typing import Any

from atb_py.errors import AtbError, printable
from atb_py.graphs.inspection.folding import fold
from atb_py.graphs.ir.graph import Graph, Node, Value
from atb_py.graphs.ir.sizes import evaluate_spec
from atb_py.ops.base.op import ViewOp

_MAX_NODES = 500  # after folding; the layout of more takes minutes, and cannot be read
_TEXT = {"fontname": "Helvetica", "fontsize": 10}
_BOX = {"shape": "box", "style": "filled,rounded", "height": 0.2, "margin": "0.05,0.03", "color": "#8c98a8"}
_PLAIN, _FUSED, _END = "#e6edf7", "#bfe8cf", "#fdf0cd"


def draw(graph: Graph, input_names: Sequence[str], symbols: Sequence[int]) -> str | None:
    """None if the graph is too large."""
    canvas, nodes = _new_canvas(), [node for node in graph.nodes() if not isinstance(node.op, ViewOp)]
    runs = fold([_signature(node, symbols) for node in nodes])
    if sum(run.period for run in runs) > _MAX_NODES:
        return None
    # Each node's number among those drawn, which it shares with its repeats.
    place = {nodes[i]: run.start + (i - run.start) % run.period for run in runs for i in range(run.start, run.end)}

    def shapes(values: Sequence[Value]) -> str:
        return ", ".join(str(evaluate_spec(value.spec, symbols)) for value in values)

    for run in runs:
        frame = {"label": f"{run.times} times", "labeljust": "l", "style": "dashed,rounded", **_TEXT}
        owner = canvas.add_subgraph(name=f"cluster{run.start}", **frame) if run.times > 1 else canvas
        for i in run.shown:
            node = nodes[i]
            label = _label(node.op.name, shapes((node.outputs + node.written)[:1]))
            tooltip = _label(node.name, f"from {shapes(node.given)}", f"to {shapes(node.outputs + node.written)}")
            owner.add_node(i, label=label, tooltip=tooltip, fillcolor=_FUSED if ".." in node.name else _PLAIN)

    names = dict(zip(graph.inputs, [*input_names, *["captured"] * len(graph.inputs)], strict=False))

    def connect(value: Value, target: int | str, *, is_repeat: bool = False) -> None:
        value = value.root
        if value.producer:
            source = place[value.producer]
            loops = isinstance(target, int) and source >= target
            canvas.add_edge(source, target, **({"style": "dashed", "constraint": False} if loops else {}))
        elif value in names and not is_repeat:
            name = f"input {graph.inputs.index(value)}"
            canvas.add_node(name, label=_label(names[value]), tooltip=shapes([value]), fillcolor=_END)
            canvas.add_edge(name, target)

    for i, node in enumerate(nodes):
        for value in node.given:
            connect(value, place[node], is_repeat=place[node] != i)
    for first, second, edge in graph.dag.edges(data=True):
        if "ordering" in edge and place[first] < place[second] and not canvas.has_edge(place[first], place[second]):
            canvas.add_edge(place[first], place[second], style="dotted")
    for i, value in enumerate(graph.outputs):
        canvas.add_node(f"output {i}", label=_label(f"output {i}", shapes([value])), fillcolor=_END)
        connect(value, f"output {i}")
    svg: str = canvas.draw(format="svg", prog="dot").decode()
    return svg[svg.index("<svg") :]


def _new_canvas() -> Any:
    try:
        from pygraphviz import AGraph
    except ImportError as error:
        raise AtbError("the HTML page needs pygraphviz: install atb-py with its `explain` extra") from error
    canvas = AGraph(name="graph", directed=True, bgcolor="transparent", ranksep=0.2, nodesep=0.1)
    canvas.node_attr.update(_BOX, **_TEXT)
    canvas.edge_attr.update(color="#667385", arrowsize=0.6)
    return canvas


def _signature(node: Node, symbols: Sequence[int]) -> Hashable:
    return repr(node.op), *(value and evaluate_spec(value.spec, symbols) for value in node.inputs)


def _label(*lines: str) -> str:
    """Graphviz reads backslashes and entities in a label, and takes one that starts with < for markup."""
    escapes = str.maketrans({"\\": "\\\\", "&": "&amp;", "<": "&lt;"})
    return "\\n".join(printable(line).translate(escapes) for line in lines)
