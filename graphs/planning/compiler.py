"""Compiles a function for a signature, and learns from its calls which sizes should be symbolic."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from atb_py.errors import naming
from atb_py.graphs import passes
from atb_py.graphs.ir.constants import Snapshots, settle
from atb_py.graphs.ir.graph import Graph
from atb_py.graphs.ir.signature import spec_of
from atb_py.graphs.ir.sizes import Symbols
from atb_py.graphs.planning.lowering import Lowerer, target_for
from atb_py.graphs.planning.program import Program
from atb_py.graphs.tracing.traced import Traced, value_of
from atb_py.graphs.tracing.tracer import Tracer
from atb_py.kernels.devices import backend_for
from atb_py.tiling.base.spec import TensorSpec, dense_strides

Specs = Sequence[TensorSpec | None]

_MAX_PROGRAMS = 32  # for one signature


@dataclass(frozen=True)
class Function:
    """What can be traced: given stand-ins for the inputs, `body` gives its results and how they are nested."""

    name: str
    input_names: Sequence[str]
    body: Callable[[Sequence[Any]], tuple[Any, Sequence[Any]]]
    snapshots: Snapshots = field(default_factory=Snapshots)
    options: passes.Options = field(default_factory=passes.Options)
    # Names, by input, for the axes known to vary. Others become symbolic once they are seen to.
    varying: dict[str, dict[int, str]] = field(default_factory=dict)

    def trace(self, specs: Specs, device: torch.device) -> tuple[Tracer, Any]:
        tracer = Tracer(device, self.snapshots, self.options.max_nodes)
        inputs = [Traced(tracer, value) if value else None for value in map(tracer.add_input, specs)]
        with torch.no_grad(), tracer.as_current(), tracer.eager:
            structure, results = self.body(inputs)
        tracer.finish([value_of(tracer, result) for result in results])
        return tracer, structure


class Compiled:
    """A program, and the calls that it serves."""

    def __init__(self, function: Function, specs: Specs, device: torch.device, groups: Sequence[Hashable]) -> None:
        """Numbers of the specs that have the same group, other than None, share one symbol."""
        self.function, self._symbols = function, Symbols()
        numbers, self._first_places = flatten(specs), dict[Hashable, int]()
        symbols: dict[Hashable, int] = {}
        for place, (group, number) in enumerate(zip(groups, numbers, strict=True)):
            if group is not None and group not in symbols:
                symbols[group], self._first_places[group] = self._symbols.new(number), place
        self._groups, self._numbers = groups, numbers
        symbolic = _unflatten(specs, (symbols.get(group, n) for group, n in zip(groups, numbers, strict=True)))

        with naming(function.name):
            backend = backend_for(device)
        tracer, self.structure = function.trace(symbolic, device)
        self._symbols.tracing = False
        self.graph: Graph = tracer.graph
        self.state = tracer.state
        with torch.inference_mode(False), torch.no_grad():
            self.report = passes.optimize(self.graph, target_for(backend), function.options)
            lowered = Lowerer(self.graph, [*symbolic, *map(spec_of, self.state)], backend)
            self.program = Program(lowered, reuse_memory=function.options.reuse_memory)
            settle(tracer.constants)
        self._symbols.close()

    def symbol_values(self, numbers: Sequence[int]) -> list[int] | None:
        """None if this program does not serve those numbers."""
        for number, first, group in zip(numbers, self._numbers, self._groups, strict=True):
            if number != (first if group is None else numbers[self._first_places[group]]):
                return None
        values = [numbers[place] for place in self._first_places.values()]
        return values if self._symbols.admit(values) else None


class Family:
    """The programs of one function for one device, dtypes and ranks."""

    def __init__(self, function: Function, specs: Specs, device: torch.device) -> None:
        self._function, self._device = function, device
        self._programs: list[Compiled] = []
        # For each number of the specs: what it has been in the calls compiled so far, and whether it varies.
        self._histories: list[Hashable] = []
        self._last: list[int] | None = None
        for name, spec in zip(function.input_names, specs, strict=True):
            axes = function.varying.get(name, {})
            self._histories += [axes.get(axis) for axis in range(len(flatten([spec])))]
        self._varies = [history is not None for history in self._histories]

    def find(self, specs: Specs) -> tuple[Compiled, list[int]]:
        numbers = flatten(specs)
        for compiled in self._programs:
            if (values := compiled.symbol_values(numbers)) is not None:
                return compiled, values
        self._programs = [self._compile(specs, numbers), *self._programs[: _MAX_PROGRAMS - 1]]
        return self.find(specs)

    def _compile(self, specs: Specs, numbers: list[int]) -> Compiled:
        varies = [v or n != last for v, n, last in zip(self._varies, numbers, self._last or numbers, strict=True)]
        # Numbers that have always been equal share a symbol. Zero never gets one.
        ids: dict[Hashable, int] = {}
        histories = [ids.setdefault(pair, len(ids)) for pair in zip(self._histories, numbers, strict=True)]
        groups = [history if v and n else None for history, v, n in zip(histories, varies, numbers, strict=True)]
        try:
            compiled = Compiled(self._function, specs, self._device, groups)
        except Exception:
            if all(group is None for group in groups):
                raise
            compiled = None
        # Plain ints suit any function, and give a real error its real sizes.
        compiled = compiled or Compiled(self._function, specs, self._device, [None] * len(groups))
        self._histories, self._varies, self._last = list(histories), varies, numbers
        return compiled


def is_dense(spec: TensorSpec) -> bool:
    return spec.strides == dense_strides(spec.shape)


def flatten(specs: Specs) -> list[int]:
    """The sizes of each spec, and its strides unless it is contiguous."""
    return [n for spec in specs if spec for n in (spec.shape if is_dense(spec) else spec.shape + spec.strides)]


def _unflatten(specs: Specs, numbers: Iterator[int]) -> Specs:
    def take(spec: TensorSpec) -> TensorSpec:
        shape = [next(numbers) for _ in spec.shape]
        return TensorSpec(shape, spec.dtype, None if is_dense(spec) else [next(numbers) for _ in spec.shape])

    return [spec and take(spec) for spec in specs]
