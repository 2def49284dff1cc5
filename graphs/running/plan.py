"""A program at one size, ready to launch. Its members with an underscore serve the library, and are no promise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch.autograd import profiler
from torch.autograd.graph import increment_version

from atb_py.errors import AtbError, expect, naming
from atb_py.graphs.ir.signature import Specs, Tensors, common_device, describe, is_flagged, is_lazy, resolved, spec_of
from atb_py.graphs.planning.program import Program
from atb_py.graphs.running.gradients import NO_GRADIENT, NoGradient
from atb_py.graphs.running.operands import Operands
from atb_py.graphs.running.replay import Replay
from atb_py.graphs.running.stepwise import Stepwise
from atb_py.tiling.base.struct import Tiling


@dataclass(frozen=True)
class Launch:
    kernel: str  # starts with "torch:" where no kernel of ours runs
    tiling: bytes
    node: str


class Plan:
    """An operation, planned for inputs of given shapes and dtypes. Safe to keep, and to share between threads.

    >>> plan = atb.Operation(atb.SoftmaxParam(axes=[-1])).setup([atb.TensorSpec([1, 2], "float32")])
    >>> [launch.kernel for launch in plan.launches]
    ['softmax']
    >>> plan.execute([ones(1, 2)])
    [tensor([[0.5000, 0.5000]])]
    """

    def __init__(
        self,
        program: Program,
        values: Sequence[int],
        specs: Specs,
        find: Callable[[Tensors], "Plan"],
        *,
        flagged: bool = False,
    ) -> None:
        """`find` gives the operation's plan for any tensors. `flagged` inputs require a gradient, or are lazy views."""
        self._program, self._values, self._specs, self._find, self._flagged = program, values, specs, find, flagged
        self._schedule = program.schedule(values, program.backend.platform())
        self._executable = program.backend.prepare(self._schedule)
        self._operands = Operands(program, values, specs)
        self._accepted: list[Any] | None = None  # describes the last inputs that `execute` could launch as they were

    @property
    def launches(self) -> list[Launch]:
        """In order, each with its `kernel`'s name, its `tiling` as bytes, and its `node`."""
        tasks = self._schedule.tasks
        data = [task.to_bytes() if isinstance(task, Tiling) else b"" for task in tasks]
        return [Launch(tasks[step.task].kernel, data[step.task], step.label) for step in self._schedule.steps]

    @property
    def workspace_size(self) -> int:
        """The bytes that `execute` needs besides its inputs and outputs."""
        return self._executable.workspace_size

    def execute(
        self,
        inputs: Tensors,
        *,
        out: Sequence[torch.Tensor] | None = None,
        workspace: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        """Runs on new tensors of the planned shapes and dtypes. `workspace` is uint8, of `workspace_size` or more."""
        if not (out is None or isinstance(out, (list, tuple))):
            raise AtbError(f"{self._program.function.name}: out: expected a list of tensors, got {type(out).__name__}")
        if self._are_accepted(inputs):
            return self._launch(inputs, out, workspace)
        padded, specs = self._checked(inputs)
        if specs != self._specs or any(tensor is not None and is_lazy(tensor) for tensor in padded):
            # Other strides need other launches, and perhaps more memory than the caller was told of.
            return self._find(padded)._run(padded, out)
        if not any(map(is_flagged, inputs)):
            self._accepted = describe(inputs)
        return self._run_flagged(padded, out, workspace)

    def bind(self, inputs: Tensors) -> Callable[[], list[torch.Tensor]]:
        """A function that runs on these very tensors, as they then are, and gives the same output tensors each time.

        On CUDA and Ascend, its calls after the first replay one device graph.
        """
        inputs, _ = self._checked(inputs)
        plan = self._find(inputs)
        return Replay(plan._run, inputs, partial(plan._program.backend.capture, plan._schedule))

    def _are_accepted(self, inputs: Any) -> bool:
        try:
            return isinstance(inputs, (list, tuple)) and describe(inputs) == self._accepted
        except (AttributeError, RuntimeError, TypeError):  # not plain tensors: `_checked` says which and why
            return False

    def _checked(self, inputs: Tensors) -> tuple[Tensors, Specs]:
        function, device = self._program.function, self._program.backend.device
        with naming(function.name):
            expect(isinstance(inputs, list | tuple), "inputs", "a list of tensors", type(inputs).__name__)
            expect(len(inputs) <= len(self._specs), "inputs", f"{len(self._specs)} tensors", len(inputs))
            inputs = [*inputs, *[None] * (len(self._specs) - len(inputs))]
            found = common_device(function.input_names, inputs)
            expect(found == device, "inputs", f"device {device}, as planned", found)
            specs = [None if tensor is None else spec_of(tensor) for tensor in inputs]
            for name, spec, planned in zip(function.input_names, specs, self._specs, strict=True):
                expect((spec and spec.dense()) == (planned and planned.dense()), name, f"{planned}, as planned", spec)
        return inputs, specs

    def _run(self, inputs: Tensors, out: Tensors | None = None) -> list[torch.Tensor]:
        """For tensors that the cache has found to be just those planned for."""
        return self._run_flagged(inputs, out, None) if self._flagged else self._launch(inputs, out, None)

    def _run_flagged(self, inputs: Tensors, out: Tensors | None, workspace: Any) -> list[torch.Tensor]:
        tensors, written = [tensor for tensor in inputs if tensor is not None], self._program.written
        tracked = [tensor for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]
        with naming(self._program.function.name):
            if tracked and (out is not None or written):
                raise AtbError(NO_GRADIENT)
            for i in written:
                lazy = i < len(tensors) and is_lazy(tensors[i])
                expect(not lazy, self._operands.names[i], "a plain tensor", "a conjugated or negated view")
        results = self._launch(list(map(resolved, inputs)), out, workspace)
        return list(NoGradient.apply(results, *tracked)) if tracked else results  # type: ignore[no-untyped-call]

    def _launch(self, inputs: Tensors, out: Tensors | None, workspace: Any) -> list[torch.Tensor]:
        """The path of every call, where each step shows in the host's time."""
        program = self._program
        executable = self._stepwise if profiler._is_profiler_enabled else self._executable
        tensors = [tensor for tensor in inputs if tensor is not None]
        tensors += program.state
        if out is None and workspace is None and not program.written:
            self._operands.add_new_outputs(tensors)
            executable.run(tensors, None)
            return [tensors[i] for i in program.results]

        changed = self._operands.add_outputs(tensors, out)
        if workspace is not None:
            self._operands.check_workspace(tensors, workspace, self.workspace_size)
        executable.run(tensors, workspace)
        increment_version(changed)
        results = [tensors[i] for i in program.results]
        for i, place in enumerate(out or ()):
            if place is not None and place is not results[i]:
                results[i] = place.copy_(results[i])
        return results

    @cached_property
    def _stepwise(self) -> Stepwise:
        return Stepwise(self._schedule, self._program.backend)
