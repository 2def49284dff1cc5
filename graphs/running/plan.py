"""The public face of a plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from atb_py.errors import expect, naming
from atb_py.graphs.ir.signature import common_device, spec_of
from atb_py.graphs.planning.compiler import Specs
from atb_py.graphs.running.cache import Entry
from atb_py.graphs.running.replay import Replay
from atb_py.graphs.running.runner import Runner, Tensors
from atb_py.tiling.base.struct import Tiling


@dataclass(frozen=True)
class Launch:
    kernel: str  # starts with "torch:" where no kernel of ours runs
    tiling: bytes
    node: str


class Plan:
    """An operation, planned for inputs of given shapes and dtypes. Safe to keep, and to share between threads."""

    def __init__(self, runner: Runner, specs: Specs, find: Callable[[Tensors], Entry]) -> None:
        self._runner, self._specs, self._find = runner, specs, find

    @property
    def launches(self) -> list[Launch]:
        tasks = self._runner.schedule.tasks
        data = [task.to_bytes() if isinstance(task, Tiling) else b"" for task in tasks]
        return [Launch(tasks[step.task].kernel, data[step.task], step.label) for step in self._runner.schedule.steps]

    @property
    def workspace_size(self) -> int:
        """The bytes that `execute` needs besides its inputs and outputs."""
        return self._runner.workspace_size

    def execute(
        self,
        inputs: Tensors,
        *,
        out: Sequence[torch.Tensor] | None = None,
        workspace: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        """Runs on new tensors of the planned shapes and dtypes. `workspace` is uint8, of `workspace_size` or more."""
        with naming(self._runner.compiled.function.name):
            expect(out is None or isinstance(out, list | tuple), "out", "a list of tensors", type(out).__name__)
        inputs, specs = self._checked(inputs)
        lazy = any(tensor is not None and (tensor.is_conj() or tensor.is_neg()) for tensor in inputs)
        if specs == self._specs and not lazy:
            return self._runner.with_torch_flags(inputs, out, workspace)
        # Other strides need other launches, and perhaps more memory than the caller was told of.
        return self._find(inputs).run(inputs, out)

    def bind(self, inputs: Tensors) -> Callable[[], list[torch.Tensor]]:
        """A function that runs on these very tensors, as they then are, and gives the same output tensors each time.

        On CUDA and Ascend, its calls after the first replay one device graph.
        """
        inputs, _ = self._checked(inputs)
        return Replay(self._find(inputs), inputs)

    def _checked(self, inputs: Tensors) -> tuple[Tensors, Specs]:
        function, device = self._runner.compiled.function, self._runner.compiled.program.backend.device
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
