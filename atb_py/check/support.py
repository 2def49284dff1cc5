"""How each operation runs on each device, found by tracing the Params of the case list. Nothing is declared twice."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch

import atb_py
from atb_py import extensions
from atb_py.check.case import Case, Tensors, groups
from atb_py.compat.refused import RefusedParam
from atb_py.graphs.ir.signature import spec_of
from atb_py.graphs.operation import Operation
from atb_py.kernels import triton
from atb_py.kernels.accelerator.cuda_lowerings import CUDA_LOWERINGS
from atb_py.kernels.devices import backend_for
from atb_py.ops.base.op import Op, ViewOp
from atb_py.ops.base.param import Fields, Param
from atb_py.ops.collectives.collective import CollectiveParam

DEVICES = ("cpu", "cuda", "npu")
WAYS = {
    "kernel": "one kernel of this library",
    "composed": "views, or several kernels",
    "torch": "torch calls within the plan: the op's reference, the vendor's matrix product, or a collective",
    "not supported": "refused by name",
}
CAVEAT = "On cuda and npu, a mode or size that a kernel does not know runs in torch; `Operation.explain` shows it."

_CPU = torch.device("cpu")
# Triton's attention knows none of their modes, which cannot be asked of it without Triton.
_CPU_ATTENTION = ("RazorFusionAttention", "RingMLA")


@dataclass(frozen=True)
class Mode:
    """A Param's switches, with what they make of it."""

    settings: tuple[str, ...]
    inputs: tuple[str, ...]
    output_count: int
    ops: tuple[type[Op], ...]  # without the views and the constants

    def way(self, device: str) -> str:
        names = {*triton.modules(), *(CUDA_LOWERINGS if device == "cuda" else ())}
        has_kernel = backend_for(_CPU).has_kernel if device == "cpu" else names.__contains__
        if not all(op.kernel and has_kernel(op.kernel.kernel) for op in self.ops):
            return "torch"
        return "kernel" if len(self.ops) == 1 else "composed"


@dataclass(frozen=True)
class Entry:
    param: type[Param]
    modes: Sequence[Mode]

    @property
    def name(self) -> str:
        return self.param.__name__.removesuffix("Param")

    def ways(self, device: str) -> str:
        """Several, where its modes differ."""
        if issubclass(self.param, RefusedParam):
            return "not supported"
        if device != "cpu" and self.name in _CPU_ATTENTION:
            return "torch"
        found = {mode.way(device) for mode in self.modes}
        return ", ".join(way for way in WAYS if way in found)


def catalogue() -> list[Entry]:
    """An entry for each Param that the package or an extension exports."""
    exported = [getattr(atb_py, name) for name in atb_py.__all__]
    exported += [value for extension in extensions.installed() for value in extension.members()]
    classes = dict.fromkeys(value for value in exported if isinstance(value, type))
    params = [kind for kind in classes if issubclass(kind, Param) and kind is not Param]
    modes: dict[type[Param], dict[tuple[object, ...], Mode]] = defaultdict(dict)
    for case in (*_listed_cases(), *_collective_cases(params)):
        if case.param is not None:
            key = (tuple(_settings(case.param)), case.param._bind().inputs)
            if key not in (known := modes[type(case.param)]):
                known[key] = _trace(case.param, case.tensors)
    entries = [Entry(param, sorted(modes[param].values(), key=lambda mode: mode.settings)) for param in params]
    return sorted(entries, key=lambda entry: entry.name)


def _listed_cases() -> Iterator[Case]:
    for group in groups():
        yield from group.make(Tensors(group.dtypes[0], _CPU))


def _collective_cases(params: Sequence[type[Param]]) -> Iterator[Case]:
    """These cannot run without a process group, and so are not in the list, but they can be traced."""
    for kind in params:
        if issubclass(kind, CollectiveParam):
            lists = {name: [1, 1] for name, value in kind() if isinstance(value, list)}
            param = kind(rank=0, rank_size=2, **lists)
            yield Case(kind.__name__, param, *map(_stand_in, param._bind().inputs))


def _stand_in(name: str) -> torch.Tensor:
    if name in ("x", "weight"):
        return torch.zeros(2, 2)
    return torch.zeros(1 if name.endswith("_count") else 2, dtype=torch.int64)


def _trace(param: Param, tensors: Sequence[torch.Tensor | None]) -> Mode:
    operation = Operation(param)
    specs = [None if tensor is None else spec_of(tensor) for tensor in operation._arguments(tensors)[1]]
    tracer, _ = operation._function.trace(specs, _CPU)
    ops = [type(node.op) for node in tracer.graph.nodes() if node.given and not isinstance(node.op, ViewOp)]
    return Mode(tuple(_settings(param)), tuple(operation._function.input_names), operation.output_num, tuple(ops))


def _settings(fields: Fields, prefix: str = "") -> Iterator[str]:
    """The enums and flags that differ from their defaults."""
    for name, value in fields:
        if isinstance(value, Fields):
            yield from _settings(value, f"{prefix}{name}.")
        elif isinstance(value, IntEnum | bool) and value != type(fields).model_fields[name].default:
            yield f"{prefix}{name}={getattr(value, 'name', value)}"
