"""A program at one size: allocates the outputs of a call, guards its memory, and launches."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch.autograd import profiler
from torch.autograd.graph import increment_version

from atb_py.errors import AtbError, expect, naming
from atb_py.graphs.ir.signature import check_storage, check_tensor, describe, extent_of, spec_of
from atb_py.graphs.ir.sizes import evaluate_spec
from atb_py.graphs.planning.compiler import Compiled
from atb_py.graphs.running.aliasing import overlapping, repeats_elements, share_elements
from atb_py.graphs.running.gradients import NO_GRADIENT, NoGradient
from atb_py.graphs.running.stepwise import Stepwise
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.tiling.base.spec import TensorSpec

Tensors = Sequence[torch.Tensor | None]


class Runner:
    def __init__(self, compiled: Compiled, values: Sequence[int], specs: Sequence[TensorSpec | None]) -> None:
        program = compiled.program
        self.compiled, self.structure, self.symbol_values = compiled, compiled.structure, values
        self.schedule = program.schedule(values, program.backend.platform())
        self._executable = program.backend.prepare(self.schedule)
        self.workspace_size = self._executable.workspace_size
        self._empty, self._results, self._written = program.backend.empty, program.results, program.written

        names = [name for name, spec in zip(compiled.function.input_names, specs, strict=True) if spec]
        outputs = [evaluate_spec(spec, values) for spec in program.outputs]
        self._names = [*names, *["a captured tensor"] * len(compiled.state), *["out"] * len(outputs)]
        self._labels = [f"{compiled.function.name}: {name}" for name in self._names]
        self._specs = [*filter(None, specs), *map(spec_of, compiled.state), *outputs]
        self._extents = [spec.extent for spec in self._specs]
        self._outputs = [(spec.shape, TORCH_DTYPES[spec.dtype]) for spec in outputs]
        self._state = describe(compiled.state)
        for i in self._written:
            with naming(compiled.function.name):
                expect(not repeats_elements(self._specs[i]), self._names[i], "distinct elements", "an expanded tensor")

    @cached_property
    def stepwise(self) -> Stepwise:
        return Stepwise(self.schedule, self.compiled.program.backend)

    def __call__(self, inputs: Tensors, out: Tensors | None = None, workspace: Any = None) -> list[torch.Tensor]:
        executable = self.stepwise if profiler._is_profiler_enabled else self._executable
        tensors = [tensor for tensor in inputs if tensor is not None]
        tensors += self.compiled.state
        for i, tensor in enumerate(tensors):
            check_storage(self._labels[i], tensor, self._extents[i])
        if out is None and workspace is None and not self._written:
            for shape, dtype in self._outputs:
                tensors.append(self._empty(shape, dtype))
            executable.run(tensors, None)
            return [tensors[i] for i in self._results]
        with naming(self.compiled.function.name):
            expect(describe(self.compiled.state) == self._state, "a captured tensor", "its first layout", "another")
            tensors += self._place_outputs(tensors, out)
            if self._written:
                self._check_written(tensors)
            if workspace is not None:
                self._check_workspace(tensors, workspace)
        executable.run(tensors, workspace)
        increment_version([tensors[i] for i in self._written])
        results = [tensors[i] for i in self._results]
        return results if out is None else _deliver(results, out)

    def _place_outputs(self, inputs: list[torch.Tensor], out: Tensors | None) -> list[torch.Tensor]:
        """The caller's tensors where kernels can write them as they are, and new ones elsewhere."""
        usable = {} if out is None else self._usable(inputs, out)
        places = enumerate(self._outputs, len(inputs))
        return [usable[i] if i in usable else self._empty(shape, dtype) for i, (shape, dtype) in places]

    def _usable(self, inputs: list[torch.Tensor], out: Tensors) -> dict[int, torch.Tensor]:
        expect(len(out) == len(self._results), "out", f"{len(self._results)} tensors", len(out))
        given = {i: t for i, t in zip(self._results, out, strict=True) if t is not None}
        for i, tensor in given.items():
            self._check_out(tensor, self._specs[i])
        numbers, tensors = [*range(len(inputs)), *given], [*inputs, *given.values()]
        usable = {i: t for i, t in given.items() if i >= len(inputs) and _is_plain(t)}
        starts = [tensor.data_ptr() for tensor in tensors]
        extents = [*self._extents[: len(inputs)], *map(extent_of, given.values())]
        for a, b in overlapping(starts, extents):
            if min(a, b) >= len(inputs):
                shared = share_elements(spec_of(tensors[a]), spec_of(tensors[b]), starts[b] - starts[a])
                expect(not shared, "out", "tensors that share no memory", "two that do")
            usable.pop(numbers[max(a, b)], None)
        return usable

    def _check_out(self, tensor: torch.Tensor, spec: TensorSpec) -> None:
        device = self.compiled.program.backend.device
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
            check_tensor("out", tensor)
        if tensor.shape != spec.shape or tensor.dtype != TORCH_DTYPES[spec.dtype] or tensor.device != device:
            raise AtbError(
                f"out: expected {spec} on {device}, got {tensor.dtype}{list(tensor.shape)} on {tensor.device}"
            )
        if not tensor.is_contiguous():
            expect(not repeats_elements(spec_of(tensor)), "out", "distinct elements", "an expanded tensor")
        check_storage("out", tensor, extent_of(tensor))
        if tensor.requires_grad and torch.is_grad_enabled():
            raise AtbError(f"out: {NO_GRADIENT}")

    def _check_written(self, tensors: list[torch.Tensor]) -> None:
        starts = [tensor.data_ptr() for tensor in tensors]
        for i, j in overlapping(starts, self._extents):
            if i in self._written or j in self._written:
                shared = share_elements(self._specs[i], self._specs[j], starts[j] - starts[i])
                expect(not shared, self._names[i], "its own memory, as the call writes in place", f"{self._names[j]}'s")

    def _check_workspace(self, tensors: list[torch.Tensor], workspace: Any) -> None:
        check_tensor("workspace", workspace)
        device = self.compiled.program.backend.device
        fits = workspace.dtype == torch.uint8 and workspace.dim() == 1 and workspace.is_contiguous()
        fits = fits and workspace.device == device
        wanted = f"contiguous uint8[{self.workspace_size}] or longer, on {device}"
        got = f"{spec_of(workspace)} on {workspace.device}"
        expect(fits and len(workspace) >= self.workspace_size, "workspace", wanted, got)
        starts = [tensor.data_ptr() for tensor in (*tensors, workspace)]
        for pair in overlapping(starts, [*self._extents, len(workspace)]):
            if len(tensors) in pair:
                raise AtbError(f"workspace: expected its own memory, got {self._names[min(pair)]}'s")

    def with_torch_flags(
        self, inputs: Tensors, out: Tensors | None = None, workspace: Any = None
    ) -> list[torch.Tensor]:
        """For inputs that require a gradient, or that torch has marked as conjugated or negated."""
        tensors = [tensor for tensor in inputs if tensor is not None]
        tracked = [tensor for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]
        with naming(self.compiled.function.name):
            if tracked and (out is not None or self._written):
                raise AtbError(NO_GRADIENT)
            for i in self._written:
                lazy = i < len(tensors) and (tensors[i].is_conj() or tensors[i].is_neg())
                expect(not lazy, self._names[i], "a plain tensor", "a conjugated or negated view")
        results = self(list(map(resolved, inputs)), out, workspace)
        return list(NoGradient.apply(results, *tracked)) if tracked else results  # type: ignore[no-untyped-call]


def resolved(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.resolve_conj().resolve_neg()


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _deliver(results: list[torch.Tensor], out: Tensors) -> list[torch.Tensor]:
    increment_version([tensor for tensor in out if tensor is not None])
    pairs = zip(results, out, strict=True)
    return [result if place is None or place is result else place.copy_(result) for result, place in pairs]
