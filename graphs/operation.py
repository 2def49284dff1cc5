"""Operation: a Param, a built graph or a traced function, behind ATB's interface."""

from collections.abc import Callable, Hashable, Sequence
from time import perf_counter_ns
from typing import Any

import torch

from atb_py.errors import AtbError, expect, naming
from atb_py.graphs.inspection.debugging import debug
from atb_py.graphs.inspection.explain import Explanation
from atb_py.graphs.ir.signature import Tensors, check_tensor, spec_of
from atb_py.graphs.passes import Options
from atb_py.graphs.planning.function import Function
from atb_py.graphs.running import run_times
from atb_py.graphs.running.cache import PlanCache
from atb_py.graphs.running.plan import Plan
from atb_py.graphs.tracing.dispatch import paused
from atb_py.graphs.tracing.traced import Traced, record, tracer_of, value_of
from atb_py.graphs.tracing.tracer import Tracer, current_tracer
from atb_py.kernels.devices import find_device
from atb_py.ops.base.param import Binding, Param, ParamError
from atb_py.tiling.base.spec import MAX_RANK, TensorSpec

_CAPACITY = 256  # plans that one operation keeps
_dispatch_modes = torch._C._len_torch_dispatch_stack


class Operation:
    """One operator, or a graph of them. It plans on the first call with given shapes, and keeps the plan.

    >>> linear = atb.Operation(atb.LinearParam(has_bias=False))
    >>> linear.forward([ones(1, 8), ones(2, 8)])
    [tensor([[8., 8.]])]
    """

    def __init__(self, param: Param) -> None:
        """Takes a frozen copy of the Param, and checks the combination of its fields."""
        if not isinstance(param, Param):
            raise ParamError(f"Operation: expected a Param, got {type(param).__name__}")
        name = type(param).__name__.removesuffix("Param") + "Operation"
        with naming(type(param).__name__):
            binding = param._bind()

        def body(inputs: Sequence[Any]) -> tuple[None, Sequence[Any]]:
            return None, record_binding(binding, inputs)

        function = Function(name, binding.inputs, body, options=Options(fuse=False))
        self._adopt(function, binding.result_count, binding.required)
        self._binding: Binding | None = binding
        self._omissible = binding.omissible or ""

    @classmethod
    def _of(cls, function: Function, output_num: int) -> "Operation":
        operation = cls.__new__(cls)
        operation._adopt(function, output_num)
        return operation

    def _adopt(
        self,
        function: Function,
        output_num: int,
        required: int | None = None,
        specialize: Callable[[Any], Function] | None = None,
    ) -> None:
        self._function, self._output_num, self._binding = function, output_num, None
        self._required = len(function.input_names) if required is None else required
        self._omissible = ""
        self._specialize = specialize or (lambda _: function)
        self._plans = PlanCache(self._specialize, _CAPACITY)

    @property
    def name(self) -> str:
        """As errors and `Prof` know it."""
        return self._function.name

    @property
    def input_num(self) -> int:
        """The number of tensors that `forward` takes."""
        return len(self._function.input_names)

    @property
    def output_num(self) -> int:
        """The number of tensors that `forward` gives."""
        return self._output_num

    def __repr__(self) -> str:
        return f"op name: {self.name}, input_num: {self.input_num}, output_num: {self.output_num}"

    def forward(self, inputs: Tensors) -> list[torch.Tensor]:
        """The outputs, as new tensors. An input that is written in place is returned itself."""
        start = perf_counter_ns()
        results = self._run(*self._arguments(inputs))[1]
        run_times.of_thread.by_name[self._function.name].append(perf_counter_ns() - start)
        return results

    def setup(self, inputs: Sequence[Any], *, device: Any = None) -> Plan:
        """Plans for tensors, or for their specs. Specs and meta tensors plan for `device`, by default the CPU."""
        return self._plan_for(*self._arguments(inputs), device)

    def explain(self, *inputs: Any) -> Explanation:
        """What fused, what did not and why, the launches and the arena. Takes tensors or specs.

        The result is a string. Its `save(path)` writes an HTML page, which is also how a notebook shows it.
        """
        static, items = self._arguments(_as_list(inputs))
        return Explanation(self._plan_for(static, items), items)

    def debug(self, *inputs: Any) -> Any:
        """Runs node by node against the references, and raises at the first node that diverges or gives a NaN."""
        return self._debug(*self._arguments(_as_list(inputs)))[1]

    def _debug(self, static: Hashable, tensors: Tensors) -> tuple[Any, list[torch.Tensor]]:
        program = self._plans.get(static, tensors)._program
        return program.structure, debug(program.function, tensors, program.backend)

    def _arguments(self, inputs: Any) -> tuple[Hashable, list[Any]]:
        """What is static about a call in ATB's style, and its tensors."""
        if not isinstance(inputs, list | tuple):
            raise ParamError(f"{self.name}: inputs: expected a list of tensors, got {type(inputs).__name__}")
        self._check_count(inputs)
        if self._omits_one(inputs):
            gap = self._function.input_names.index(self._omissible)
            return None, [*inputs[:gap], None, *inputs[gap:]]
        return None, [*inputs, *[None] * (self.input_num - len(inputs))]

    def _omits_one(self, inputs: Sequence[Any]) -> bool:
        return bool(self._omissible) and len(inputs) == self.input_num - 1

    def _check_count(self, inputs: Sequence[Any]) -> None:
        names = self._function.input_names
        if self._omits_one(inputs):
            names = tuple(name for name in names if name != self._omissible)
        elif not self._required <= len(inputs) <= len(names):
            raise AtbError(f"{self.name}: expected {len(names)} inputs ({', '.join(names)}), got {len(inputs)}")
        for name, item in zip(names[: self._required], inputs, strict=False):
            if item is None:
                raise AtbError(f"{self.name}: {name}: expected a tensor, got None")

    def _run(self, static: Hashable, tensors: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The results, and how they are nested."""
        if _dispatch_modes() and (tracer := current_tracer.get(None)) and not tracer_of(tensors):
            return self._run_within(tracer, static, tensors)
        plan = self._plans.lookup(static, tensors)
        if plan is None:
            if tracer_of(tensors):
                return self._inline(static, tensors, self.name)
            plan = self._plans.add(static, tensors)
        return plan._program.structure, plan._run(tensors)

    def _run_within(self, tracer: Tracer, static: Hashable, tensors: Sequence[Any]) -> tuple[Any, list[Any]]:
        """A call on real tensors alone, from a function that is being traced."""
        given = [x for x in tensors if isinstance(x, torch.Tensor)]
        if any(map(tracer.captures.is_written, given)):
            return self._inline(static, tensors, self.name)
        with paused():
            plan = self._plans.get(static, tensors)
            results = plan._run(tensors)
        tracer.captures.note_eager(given, [x for x in results if not any(x is other for other in given)])
        return plan._program.structure, results

    def _inline(self, static: Hashable, tensors: Sequence[Any], name: str) -> tuple[Any, list[Any]]:
        """Adds this operation's nodes to the graph being traced, where they fuse with the rest."""
        if self._binding:
            return None, record_binding(self._binding, tensors, name)
        tracer, function = tracer_of(tensors) or current_tracer.get(), self._specialize(static)
        inputs = [x if isinstance(x, Traced) else Traced(tracer, value_of(tracer, x)) for x in tensors]
        with tracer.scope(name, function.snapshots):
            structure, results = function.body(inputs)
        return structure, list(results)

    def _plan_for(self, static: Hashable, items: Sequence[Any], device: Any = None) -> Plan:
        function = self._specialize(static)
        with naming(self.name):
            specs = [_spec(name, item) for name, item in zip(function.input_names, items, strict=True)]
        devices = [item.device for item in items if isinstance(item, torch.Tensor) and not item.is_meta]
        device = find_device(device or next(iter(devices), "cpu"))
        return self._plans.plan(static, function, specs, device)


def _as_list(inputs: Sequence[Any]) -> Sequence[Any]:
    return inputs[0] if len(inputs) == 1 and isinstance(inputs[0], list | tuple) else inputs


def _spec(name: str, item: Any) -> TensorSpec | None:
    if isinstance(item, TensorSpec):
        numbers = item.shape + item.strides
        valid = item.rank == len(item.strides) <= MAX_RANK and all(type(n) is int and n >= 0 for n in numbers)
        expect(valid, name, f"at most {MAX_RANK} sizes and strides of at least 0", item)
        return item
    if item is not None:
        check_tensor(name, item)
    return None if item is None else spec_of(item)


def record_binding(binding: Binding, inputs: Sequence[Any], name: str | None = None) -> list[Traced]:
    """Adds a Param's node, given its inputs in ATB's order."""
    by_name = dict(zip(binding.inputs, inputs, strict=True))
    return record(binding.op, *map(by_name.get, binding.op.input_names), name=name)
