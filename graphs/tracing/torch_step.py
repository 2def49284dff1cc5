"""An operator that no kernel of ours serves: torch runs it between launches, and its meta kernel gives the shapes."""

import linecache
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from traceback import walk_stack, walk_tb
from typing import Any

import torch
from torch._ops import OpOverload

from atb_py.errors import AtbError, expect
from atb_py.graphs.ir.sizes import Size
from atb_py.graphs.ir.symbol_node import unwrapped
from atb_py.graphs.tracing import schemas
from atb_py.graphs.tracing.schemas import leaves, map_leaves, mapped
from atb_py.graphs.tracing.traced import VALUE_NEEDED, Traced, record
from atb_py.graphs.tracing.tracer import current_tracer
from atb_py.ops.base.op import Op
from atb_py.tiling.base.spec import TensorSpec

_TENSOR = object()  # marks a tensor's place among the arguments
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True, eq=False)
class TorchStep(Op):
    operator: OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any]
    specs: Sequence[TensorSpec]
    places: tuple[int, ...]  # of the new tensors, among all that it gives
    targets: tuple[int, ...]  # the inputs that it writes
    repeatable: bool
    source: str

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def name(self) -> str:
        return schemas.name_of(self.operator)

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(f"tensor {i}" for i in range(sum(x is _TENSOR for x in leaves(self.args, self.kwargs))))

    @property
    def writes(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(f"tensor {i}" for i in self.targets)

    @property
    def pure(self) -> bool:  # type: ignore[override]
        return self.repeatable

    def infer(self, *_: object) -> Sequence[TensorSpec]:
        return self.specs

    def reference(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        # Torch chose this operator for tensors that passed for contiguous. A view may ask for alignment too.
        fresh = torch.clone if schemas.is_view(self.operator) else torch.Tensor.contiguous
        tensors = tuple(
            x if i in self.targets else fresh(x, memory_format=torch.contiguous_format) for i, x in enumerate(tensors)
        )
        given = iter(tensors)
        args, kwargs = map_leaves(lambda x: next(given) if x is _TENSOR else x, self.args, self.kwargs)
        try:
            with torch.no_grad(), torch._C._DisableAutocast():  # its casts were traced
                results = leaves([self.operator(*args, **kwargs)])
        except (RuntimeError, IndexError, ValueError) as error:
            raise AtbError(str(error)) from error
        # What only a backward pass would need may be None, where the meta kernel gives an empty tensor.
        return [torch.empty(0) if results[i] is None else results[i] for i in self.places]


def record_step(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Adds the step, and gives what the operator would."""
    tracer, tensors = current_tracer.get(), [x for x in leaves(args, kwargs) if isinstance(x, Traced)]
    device = kwargs.get("device") or (tracer.device if tensors else torch.device("cpu"))
    expect(device.type == tracer.device.type, f"torch's {schemas.name_of(op)}", f"device {tracer.device}", device)
    args, kwargs = map_leaves(lambda x: int(x) if isinstance(x, Size) else x, args, kwargs)
    written = schemas.written(op, args, kwargs)
    targets = tuple(i for i, x in enumerate(tensors) if any(x is target for target in written))
    result, twins = _on_meta(op, args, kwargs)
    for i in targets:
        expect(twins[i].shape == tensors[i].shape, "out", f"shape {list(twins[i].shape)}", list(tensors[i].shape))

    new = {i: x for i, x in enumerate(leaves([result])) if _is_tensor(x) and not any(x is twins[t] for t in targets)}
    specs = [TensorSpec([unwrapped(size) for size in x.shape], x.dtype) for x in new.values()]
    repeatable = bool(new or targets) and not schemas.is_random(op, args, kwargs)
    template = map_leaves(lambda x: _TENSOR if isinstance(x, Traced) else x, args, kwargs)
    outputs = record(TorchStep(op, *template, specs, tuple(new), targets, repeatable, _source()), *tensors)[: len(new)]

    tracer.aliases.written += [x.value for x in written if isinstance(x, Traced)]
    tracer.aliases.sources.update(dict.fromkeys(x.value for x in outputs))
    if schemas.is_view(op):
        tracer.aliases.note_loose_view(schemas.name_of(op), *(x.value for x in (tensors[0], *outputs)))
    ours, theirs = iter(outputs), {id(twins[i]): tensors[i] for i in targets}
    return mapped(lambda x: (theirs[id(x)] if id(x) in theirs else next(ours)) if _is_tensor(x) else x, result)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _on_meta(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, list[torch.Tensor]]:
    """The operator's result on tensors without values, and those tensors."""
    if torch.Tag.data_dependent_output in op.tags:
        raise AtbError(VALUE_NEEDED)
    try:
        return _with_sizes(op, args, kwargs, lambda size: size)
    except Exception:  # most meta kernels take symbols; for the others, the plan is tied to these sizes
        pass
    try:
        return _with_sizes(op, args, kwargs, int)
    except (RuntimeError, NotImplementedError) as error:
        if _DATA_DEPENDENT.intersection(op.tags) or "meta" in str(error).lower():
            raise AtbError(f"torch's {schemas.name_of(op)} gives no shapes ahead of a run: {VALUE_NEEDED}") from error
        raise


def _with_sizes(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], size: Callable[[int], int]
) -> tuple[Any, list[torch.Tensor]]:
    def twin(x: Any) -> Any:
        if isinstance(x, Traced):
            return torch.empty([size(n) for n in x.shape], dtype=x.dtype, device="meta")
        return None if isinstance(x, torch.Generator) else x

    args, kwargs = map_leaves(twin, args, kwargs)
    if any(argument.name == "device" and argument.kwarg_only for argument in op._schema.arguments):
        kwargs["device"] = torch.device("meta")
    result = op(*args, **kwargs)
    for x in filter(_is_tensor, leaves([result])):
        expect(x.layout == torch.strided and not x.is_nested, "the result", "a dense tensor", x.layout)
    return result, list(filter(_is_tensor, leaves(args, kwargs)))


def _is_ours_or_torchs(module: str) -> bool:
    layer = module.startswith("torch.nn.modules.") and module != "torch.nn.modules.module"
    return module.startswith(("atb_py.", "torch.", "contextlib")) and not layer


def _source() -> str:
    """The line of the user's code, or of a torch.nn layer, that is running."""
    for frame, line in walk_stack(sys._getframe()):
        if not _is_ours_or_torchs(frame.f_globals.get("__name__", "")):
            file = frame.f_code.co_filename
            return f"{file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")
    return ""


def raised_by_torch(error: BaseException) -> bool:
    """Any other failure that is no AtbError is a bug of ours, and must not pass for the caller's."""
    *_, (frame, _) = walk_tb(error.__traceback__)
    return isinstance(error, RuntimeError) or not frame.f_globals.get("__name__", "").startswith("atb_py.")
