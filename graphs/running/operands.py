"""The tensors of a call: finds a place for each output, and keeps what is written apart from the rest.

What follows from the tensors' layouts is checked once for each layout, and what follows from their addresses is
remembered, so a call with `out` costs little more than one without.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from atb_py.errors import AtbError, expect, naming
from atb_py.graphs.ir.overlaps import overlapping, repeats_elements, share_elements
from atb_py.graphs.ir.signature import Specs, Tensors, check_storages, check_tensor, describe, is_lazy, spec_of
from atb_py.graphs.ir.sizes import evaluate_spec
from atb_py.graphs.planning.program import Program
from atb_py.graphs.running.gradients import NO_GRADIENT
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.tiling.base.spec import TensorSpec

_MAX_LAYOUTS = 16  # of `out`, for one plan
_data_ptr = torch.Tensor.data_ptr


@dataclass(frozen=True, eq=False)
class _Layout:
    """The inputs, the captured tensors and then the given ones of `out`: all but where they lie."""

    names: Sequence[str]
    labels: Sequence[str]  # the names, after the operation's
    specs: Sequence[TensorSpec]
    extents: Sequence[int]
    written: frozenset[int]
    first_out: int
    results: dict[int, int]  # for each of `out`, by its place here, the number of the tensor that it receives
    plain: frozenset[int]  # those of `out` that a kernel could write as they are
    outputs: range  # the numbers of the program's outputs
    tracked: bool  # one of `out` requires a gradient


class Operands:
    """Numbered as the program numbers them: the inputs, the captured tensors that it writes, and the outputs."""

    def __init__(self, program: Program, values: Sequence[int], specs: Specs) -> None:
        self._program, self._owner, self._empty = program, program.function.name, program.backend.empty
        names = [name for name, spec in zip(program.function.input_names, specs, strict=True) if spec]
        self.names = [*names, *["a captured tensor"] * len(program.state)]
        self._first_output = len(self.names)
        outputs = [evaluate_spec(spec, values) for spec in program.outputs]
        self.names += ["out"] * len(outputs)
        self._labels = [f"{self._owner}: {name}" for name in self.names]
        self._specs = [*filter(None, specs), *map(spec_of, program.state), *outputs]
        self._extents = [spec.extent for spec in self._specs]
        self._outputs = [(spec.shape, TORCH_DTYPES[spec.dtype]) for spec in outputs]
        self._state = describe(program.state)
        self._layouts: dict[Hashable, _Layout] = {}
        for i in program.written:
            expect(not repeats_elements(self._specs[i]), self._labels[i], "distinct elements", "an expanded tensor")

    def add_new_outputs(self, tensors: list[torch.Tensor]) -> None:
        """For a call that writes none of its caller's tensors."""
        check_storages(self._labels, tensors, self._extents)
        for shape, dtype in self._outputs:
            tensors.append(self._empty(shape, dtype))

    def add_outputs(self, tensors: list[torch.Tensor], out: Tensors | None) -> list[torch.Tensor]:
        """Those of `out` where kernels can write them, and new ones elsewhere. Gives all that the call changes."""
        if self._state and describe(self._program.state) != self._state:
            raise AtbError(f"{self._owner}: a captured tensor: expected its first layout, got another")
        layout = self._layout(out)
        given = tensors.copy()
        for tensor in out or ():
            if tensor is not None:
                given.append(tensor)
        check_storages(layout.labels, given, layout.extents)
        if layout.tracked and torch.is_grad_enabled():
            raise AtbError(f"{self._owner}: out: {NO_GRADIENT}")
        for number, place in _places(layout, *map(_data_ptr, given)):
            tensors.append(self._empty(*self._outputs[number]) if place is None else given[place])
        changed = given[layout.first_out :]
        for i in layout.written:
            changed.append(given[i])
        return changed

    def _layout(self, out: Tensors | None) -> _Layout:
        try:
            return self._layouts[None if out is None else tuple(describe(out))]
        except (KeyError, AttributeError, RuntimeError, TypeError):  # new, or not plain tensors: the checks say which
            pass
        with naming(self._owner):
            layout = self._new_layout(out)
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts.clear()
        self._layouts[None if out is None else tuple(describe(out))] = layout
        return layout

    def _new_layout(self, out: Tensors | None) -> _Layout:
        first, numbers = self._first_output, self._program.results
        if out is not None:
            expect(len(out) == len(numbers), "out", f"{len(numbers)} tensors", len(out))
        given = [(number, tensor) for number, tensor in zip(numbers, out or (), strict=False) if tensor is not None]
        for number, tensor in given:
            self._check_out(tensor, self._specs[number])
        specs = [*self._specs[:first], *(spec_of(tensor) for _, tensor in given)]
        return _Layout(
            names=[*self.names[:first], *["out"] * len(given)],
            labels=[*self._labels[:first], *[f"{self._owner}: out"] * len(given)],
            specs=specs,
            extents=[spec.extent for spec in specs],
            written=frozenset(self._program.written),
            first_out=first,
            results={place: number for place, (number, _) in enumerate(given, first)},
            plain=frozenset(place for place, (_, t) in enumerate(given, first) if t.is_contiguous() and not is_lazy(t)),
            outputs=range(first, len(self._specs)),
            tracked=any(tensor.requires_grad for _, tensor in given),
        )

    def _check_out(self, tensor: torch.Tensor, spec: TensorSpec) -> None:
        check_tensor("out", tensor)
        device = self._program.backend.device
        if tensor.shape != spec.shape or tensor.dtype != TORCH_DTYPES[spec.dtype] or tensor.device != device:
            got = f"{tensor.dtype}{list(tensor.shape)} on {tensor.device}"
            raise AtbError(f"out: expected {spec} on {device}, got {got}")
        expect(not repeats_elements(spec_of(tensor)), "out", "distinct elements", "an expanded tensor")

    def check_workspace(self, tensors: Sequence[torch.Tensor], workspace: Any, size: int) -> None:
        with naming(self._owner):
            check_tensor("workspace", workspace)
            device = self._program.backend.device
            fits = workspace.dtype == torch.uint8 and workspace.dim() == 1 and workspace.is_contiguous()
            fits = fits and workspace.device == device and len(workspace) >= size
            wanted = f"contiguous uint8[{size}] or longer, on {device}"
            expect(fits, "workspace", wanted, f"{spec_of(workspace)} on {workspace.device}")
            starts = [tensor.data_ptr() for tensor in (*tensors, workspace)]
            for pair in overlapping(starts, [*self._extents, len(workspace)]):
                if len(tensors) in pair:
                    raise AtbError(f"workspace: expected its own memory, got {self.names[min(pair)]}'s")


@lru_cache(maxsize=1024)
def _places(layout: _Layout, *starts: int) -> Sequence[tuple[int, int | None]]:
    """For each output, counted from 0, which of the tensors at these addresses a kernel may write it to, if any."""
    usable = set(layout.plain)
    for i, j in overlapping(starts, layout.extents):
        _check_apart(layout, i, j, starts[j] - starts[i])
        usable.discard(max(i, j))
    places = {layout.results[place]: place for place in usable}
    return [(i, places.get(number)) for i, number in enumerate(layout.outputs)]


def _check_apart(layout: _Layout, i: int, j: int, distance: int) -> None:
    """For two tensors whose ranges meet. One of `out` may lie on an input, as it is then written last, by a copy."""
    if min(i, j) >= layout.first_out and layout.results[i] != layout.results[j]:
        wanted, got = "tensors that share no memory", "two that do"
    elif max(i, j) < layout.first_out and (i in layout.written or j in layout.written):
        wanted, got = "its own memory, as the call writes in place", f"{layout.names[j]}'s"
    else:
        return
    shared = share_elements(layout.specs[i], layout.specs[j], distance)
    expect(not shared, layout.labels[i], wanted, got)
