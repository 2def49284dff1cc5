"""Turns a graph into launches over buffers. Sizes may still be symbolic, so nothing is tiled yet."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple, cast

import torch

from atb_py.errors import AtbError, expect, naming
from atb_py.graphs.ir.constants import Constant
from atb_py.graphs.ir.graph import Graph, Node, Value
from atb_py.graphs.ir.sizes import map_fields
from atb_py.graphs.passes.rewriting import Target
from atb_py.graphs.planning.memory import Buffer
from atb_py.graphs.planning.placement import Placement
from atb_py.kernels.backend import Backend
from atb_py.kernels.schedule import HostTask
from atb_py.ops.base.op import Op, ViewOp
from atb_py.ops.movement.reshape import Reshape
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Tiling
from atb_py.tiling.base.view import View, is_unit
from atb_py.tiling.movement.strided_copy import StridedCopyTiling


class Launch(NamedTuple):
    task: Tiling | HostTask  # with bare specs in place of views, so that equal nodes have equal tasks
    operands: Sequence[View | None]
    indices: Sequence[View]  # the operands whose values the kernel checks
    label: str


def buffer_of(view: View) -> Buffer:
    return cast(Buffer, view.buffer)


def _bare(view: TensorSpec) -> TensorSpec:
    return TensorSpec(view.shape, view.dtype, view.strides)


def _temporary(spec: TensorSpec) -> View:
    return View(spec.dense(), Buffer(spec.nbytes))


class _NoKernel(Exception):
    pass


def target_for(backend: Backend) -> Target:
    return Target(backend, partial(_has_kernels, backend))


def _has_kernels(backend: Backend, node: Node) -> bool:
    """Whether the node would run as kernels. An accelerator's may know only some of an op's modes."""
    if backend.knows_every_mode:
        return bool(node.op.kernel and backend.has_kernel(node.op.kernel.kernel))
    trial = Lowerer(Graph(), (), backend)
    return trial.try_kernels(
        node.op, *(trial.temporary(value.spec) if value else None for value in (*node.inputs, *node.outputs))
    )


class Lowerer:
    """Implements `Lowering`."""

    def __init__(self, graph: Graph, specs: Sequence[TensorSpec | None], backend: Backend) -> None:
        self.backend = backend
        self.launches: list[Launch] = []
        self.inputs: list[Buffer] = []
        self.outputs: list[TensorSpec] = []  # the tensors to allocate, which are numbered after the inputs
        self._views: dict[Value, View] = {}
        self._constants: dict[Constant, Buffer] = {}
        self._emitted: dict[Hashable, tuple[Any, object]] = {}
        self._label = "the graph"
        self._placement = Placement(_temporary)
        self.torch_steps: list[Node] = []
        for value, spec in zip(graph.inputs, specs, strict=True):
            if value and spec:
                self.inputs.append(Buffer(spec.nbytes, tensor=len(self.inputs), written=value.is_written))
                self._views[value] = View(spec, self.inputs[-1])
        for node in graph.nodes():
            if not isinstance(node.op, ViewOp):
                self._label = node.label
                with naming(node.label):
                    self._lower(node)
        self._label = "the graph's outputs"
        self.results = [self._result(value) for value in graph.outputs]
        for step, launch in enumerate(self.launches):
            for view in filter(None, launch.operands):
                buffer_of(view).touch(step)

    def _view(self, value: Value) -> View:
        """A view that needs a copy is resolved at each use, so that it sees the writes made until then."""
        if value.constant:
            buffer = self._constants.setdefault(value.constant, Buffer(0, constant=value.constant))
            return View(value.spec, buffer)
        path: list[tuple[Value, ViewOp]] = []
        while value not in self._views and not value.constant:
            assert value.producer
            op = cast(ViewOp, value.producer.op)
            if not (path and isinstance(op, Reshape) and isinstance(path[-1][1], Reshape)):  # the later one decides
                path.append((value, op))
            [value] = value.producer.given
        view = self._view(value) if value.constant else self._views[value]
        buffer = buffer_of(view)
        for value, op in reversed(path):
            view = op.restride(view) or cast(View, op.restride(self._dense(view)))
            if view.buffer is buffer:
                self._views[value] = view
        return view

    def _lower(self, node: Node) -> None:
        op, inputs = node.op, [self._view(value) if value else None for value in node.inputs]
        outputs = [self._place(node, value) for value in node.outputs]
        self._views.update(zip(node.outputs, outputs, strict=True))
        stand_ins = []
        for name in op.writes:
            i = op.input_names.index(name)
            if (value := node.inputs[i]) and (view := inputs[i]):
                self._check_writable(name, value, view)
                inputs[i] = usable = self.rows(view)
                stand_ins += [] if usable.buffer is view.buffer else [(usable, view)]
        inputs = self._apart_from_writes(op, inputs) if op.writes else inputs
        if not self.try_kernels(op, *inputs, *outputs):
            self.torch_steps.append(node)
            self.call(f"torch: {op.name}", _Reference(op), *inputs, *outputs)
        for stand_in, view in stand_ins:
            self.copy(stand_in, view)

    def _place(self, node: Node, value: Value) -> View:
        """A library's product, and a kernel compiled for aligned results, each want memory of their own."""
        return self._placement.place(node, value) if self.backend.own_products else self.temporary(value.spec)

    def try_kernels(self, op: Op, *views: View | None) -> bool:
        """Adds the op's launches, or none at all if the device lacks a kernel or a mode that one of them needs."""
        if not (op.kernel and self.backend.has_kernel(op.kernel.kernel)):
            return False
        before, known = len(self.launches), len(self._emitted)
        try:
            op.lower(self, *views)
        except _NoKernel:
            del self.launches[before:]
            self._emitted = dict(list(self._emitted.items())[:known])
            return False
        return True

    def _apart_from_writes(self, op: Op, inputs: list[View | None]) -> list[View | None]:
        """Copies the inputs that the op might overwrite while it reads them."""
        named = list(zip(op.input_names, inputs, strict=True))
        written = [(name, view) for name, view in named if view and name in op.writes]
        for (first, a), (second, b) in combinations(written, 2):
            same = a.buffer is b.buffer and a.offset == b.offset and a.numel and b.numel
            expect(not same, second, "its own memory, as it is written in place", f"{first}'s")
        buffers = {view.buffer for _, view in written}
        return [self._dense(x) if x and x.buffer in buffers and name not in op.writes else x for name, x in named]

    def _check_writable(self, name: str, value: Value, view: View) -> None:
        repeats = any(stride == 0 and size > 1 for size, stride in zip(view.shape, view.strides, strict=True))
        if value.root.constant or view.buffer is not self._views[value.root].buffer or (repeats and view.numel):
            raise AtbError(f"{name}: expected a tensor that can be written, got an expanded one or a reshaped copy")
        buffer_of(view).written = True

    def _result(self, value: Value) -> int:
        """The number of the call's tensor that holds this output."""
        view = self._view(value)
        buffer = buffer_of(view)
        if value.is_written and not value.producer and buffer.tensor is not None:
            return buffer.tensor
        if not (buffer.temporary and view.is_dense and view.nbytes == buffer.nbytes):
            self.copy(view, copy := self.temporary(view))
            buffer = buffer_of(copy)
        buffer.tensor = len(self.inputs) + len(self.outputs)
        self.outputs.append(value.spec)
        return buffer.tensor

    def launch(self, tiling: Tiling) -> None:
        if self.backend.expand(tiling, self):
            return
        if not self.backend.supports(tiling):
            raise _NoKernel
        operands = list(tiling.operands())
        indices = [operand.spec for operand in operands if operand.indices and operand.spec]
        self.launches.append(Launch(map_fields(tiling, _bare), [x.spec for x in operands], indices, self._label))

    def call(self, name: str, function: Callable[..., object], *operands: View | None) -> None:
        task = HostTask(name, function, tuple(view and _bare(view) for view in operands))
        self.launches.append(Launch(task, operands, (), self._label))

    def once(self, emit: Callable[..., Any], *arguments: object) -> Any:
        if any(isinstance(x, View) and buffer_of(x).written for x in arguments):
            return emit(self, *arguments)
        # A value has one view. Comparing views would compare their sizes, which may be symbols, and not their places.
        key = (emit, *(id(x) if isinstance(x, View) else x for x in arguments))
        if key not in self._emitted:
            self._emitted[key] = emit(self, *arguments), arguments  # which keeps those ids taken
        return self._emitted[key][0]

    def is_given(self, x: View) -> bool:
        buffer = buffer_of(x)
        return bool(buffer.constant) or (buffer in self.inputs and not buffer.written)

    def temporary(self, spec: TensorSpec) -> View:
        return _temporary(spec)

    def copy(self, x: View, out: View) -> None:
        if self.backend.supports(tiling := StridedCopyTiling(x=x, out=out)):
            self.launch(tiling)
        else:
            self.call("torch: copy", torch.Tensor.copy_, out, x)

    def _dense(self, x: View) -> View:
        self.copy(x, out := self.temporary(x))
        return out

    def reshape(self, x: View, *shape: int) -> View:
        return x.reshaped(shape) or self.reshape(self._dense(x), *shape)

    def rows(self, x: Any, *shape: int) -> Any:
        if x is None:
            return None
        x = self.reshape(x, *shape) if shape else x
        if not x.rank or is_unit(x.strides[-1]):
            return x
        return x.strided(x.shape, (*x.strides[:-1], 1)) if x.shape[-1] == 1 else self._dense(x)


@dataclass(frozen=True)
class _Reference:
    """Runs an op's reference as a launch."""

    op: Op

    @property
    def only_enqueues(self) -> bool:
        return self.op.only_enqueues

    def __call__(self, *tensors: Any) -> None:
        count = len(self.op.input_names)
        outputs, results = tensors[count:], self.op.reference(*tensors[:count])
        planned, got = ([list(x.shape) for x in group] for group in (outputs, results))
        expect(got == planned, "the results", f"shapes {planned}, as planned", got)
        for out, result in zip(outputs, results, strict=True):
            out.copy_(result)
