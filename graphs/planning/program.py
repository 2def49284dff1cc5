"""A graph compiled for a pattern of calls. What is left to do for each size is the tiling, and the offsets."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from atb_py.errors import AtbError, printable
from atb_py.graphs import passes
from atb_py.graphs.ir.constants import hold_all, settle
from atb_py.graphs.ir.graph import Node
from atb_py.graphs.ir.signature import spec_of
from atb_py.graphs.ir.sizes import evaluate, evaluate_spec, map_fields
from atb_py.graphs.planning.function import Function
from atb_py.graphs.planning.lowering import Launch, Lowerer, buffer_of, target_for
from atb_py.graphs.planning.memory import Arena, Buffer
from atb_py.graphs.planning.symbolic import History, SymbolicSpecs
from atb_py.graphs.tracing.torch_step import TorchStep
from atb_py.graphs.tracing.tracer import Tracer
from atb_py.kernels.backend import Backend
from atb_py.kernels.schedule import Address, HostTask, Schedule, Step
from atb_py.tiling.base.platform import Platform
from atb_py.tiling.base.struct import Tiling
from atb_py.tiling.base.view import View


def _described(node: Node) -> str:
    return f"{node.op.name}, at {node.op.source}" if isinstance(node.op, TorchStep) else node.label


class Program:
    fixed_because = ""  # why sizes that vary have no symbols, if they have none

    def __init__(
        self,
        function: Function,
        inputs: SymbolicSpecs,
        history: History,
        traced: Tracer,
        structure: Any,
        backend: Backend,
    ) -> None:
        """Rewrites and lowers the graph that was traced from `inputs`. `structure` is how its results are nested."""
        self.function, self.inputs, self.history, self.backend = function, inputs, history, backend
        self.graph, self.state, self.structure = traced.graph, traced.state, structure
        inputs.symbols.tracing = False
        self.report = passes.optimize(self.graph, target_for(backend), inputs.symbols, function.options)
        lowered = Lowerer(self.graph, [*inputs.specs, *map(spec_of, self.state)], backend)
        self.torch_steps = list(dict.fromkeys(map(_described, lowered.torch_steps)))
        if function.options.strict and self.torch_steps:
            steps = "".join(f"\n  {step}" for step in self.torch_steps)
            raise AtbError(printable(f"{function.name}: strict: these would run as torch steps:{steps}"))
        self._lay_out(lowered)
        settle(traced.constants)
        inputs.symbols.close()

    def _lay_out(self, lowered: Lowerer) -> None:
        """Gives every operand of every launch a place: in a tensor of the call, in the arena or in a constant."""
        self.outputs, self.results = lowered.outputs, lowered.results
        self.written = [i for i, buffer in enumerate(lowered.inputs) if buffer.written]
        self._tensor_count = len(lowered.inputs) + len(lowered.outputs)

        views = [view for launch in lowered.launches for view in launch.operands if view]
        buffers = list(dict.fromkeys(map(buffer_of, views)))
        temporaries = [buffer for buffer in buffers if buffer.temporary]
        self.arena = Arena(temporaries, reuse=self.function.options.reuse_memory)
        constants = {buffer: buffer.constant for buffer in buffers if buffer.constant}
        hold_all(constants.values(), self.backend)
        self._constants = [constant.read() for constant in constants.values()]
        self._constant_numbers = {buffer: self._tensor_count + 1 + i for i, buffer in enumerate(constants)}

        self._tasks: dict[Tiling | HostTask, int] = {}
        # A buffer's number, its slot if that is the arena, and an offset in bytes. Entry 0 is the absent tensor.
        self._places: dict[tuple[int, int | None, int], int] = {(-1, None, 0): 0}
        self._first_checks: dict[Hashable, Step] = {}
        self._steps = [self._step(launch, len(lowered.inputs)) for launch in lowered.launches]

    def _place(self, view: View | None) -> int:
        if view is None:
            return 0
        buffer = buffer_of(view)
        number = self._constant_numbers.get(buffer, self._tensor_count) if buffer.tensor is None else buffer.tensor
        place = (number, self.arena.slot_of.get(buffer), view.offset * view.dtype.itemsize)
        return self._places.setdefault(place, len(self._places))

    def _step(self, launch: Launch, input_count: int) -> Step:
        def given(buffer: Buffer) -> bool:
            is_input = buffer.tensor is not None and buffer.tensor < input_count
            return bool(buffer.constant) or (is_input and not buffer.written)

        task = self._tasks.setdefault(launch.task, len(self._tasks))
        computed = not all(given(buffer_of(view)) for view in launch.indices)
        step = Step(task, tuple(map(self._place, launch.operands)), launch.label, checked=computed)
        if launch.indices and not computed:
            self._first_checks.setdefault((task, *map(self._place, launch.indices)), step)
        return step

    @cached_property
    def _fixed_addresses(self) -> list[Address | None]:
        """Most are weights, which lie in the same place at every size."""
        return [
            Address(n, offset) if slot is None and type(offset) is int else None for n, slot, offset in self._places
        ]

    def schedule(self, values: Sequence[int], platform: Platform) -> Schedule:
        """The launches under these values of the symbols."""
        starts = self.arena.offsets(values)
        addresses = [
            fixed or Address(number, evaluate(offset, values) + (0 if slot is None else starts[slot]))
            for fixed, (number, slot, offset) in zip(self._fixed_addresses, self._places, strict=True)
        ]
        return Schedule(
            platform=platform,
            tasks=[self._at_size(task, values, platform) for task in self._tasks],
            steps=self._steps,
            first_checks=list(self._first_checks.values()),
            addresses=addresses,
            tensor_count=self._tensor_count,
            arena_size=starts[-1],
            constants=self._constants,
        )

    def _at_size(self, task: Tiling | HostTask, values: Sequence[int], platform: Platform) -> Tiling | HostTask:
        if isinstance(task, HostTask):
            return replace(task, specs=tuple(spec and evaluate_spec(spec, values) for spec in task.specs))
        return self.backend.tile(map_fields(task, lambda spec: evaluate_spec(spec, values), values), platform)
