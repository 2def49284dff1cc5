"""The stand-in for a tensor while a function is traced: a torch.Tensor without values, whose sizes may be symbolic."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch

from atb_py.errors import AtbError, expect
from atb_py.graphs.ir.constants import Constant
from atb_py.graphs.ir.graph import Value
from atb_py.graphs.tracing.tracer import AFTER_RETURN, Tracer, current_tracer
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.ops.base.call import Call
from atb_py.ops.base.op import Op
from atb_py.ops.movement.reshape import Reshape

VALUE_NEEDED = (
    "a tensor's values cannot steer a graph, or decide a shape in it; use torch.where or a mask, "
    "move the decision out of the graph, or wrap that part in @atb.custom_op"
)


def tracer_of(values: Sequence[object]) -> Tracer | None:
    return next((value.tracer for value in values if type(value) is Traced), None)


def value_of(tracer: Tracer, x: Any) -> Value:
    if not isinstance(x, Traced):
        return tracer.captures.value_of(x)
    expect(x.tracer is tracer, "a traced tensor", "one of this graph", "one of another")
    return x.value


def record(op: Op, *inputs: torch.Tensor | Constant | None, name: str | None = None) -> list["Traced"]:
    """Adds a node to the graph that the inputs belong to."""
    tracer = tracer_of(inputs) or current_tracer.get()
    values = [None if x is None else value_of(tracer, x) for x in inputs]
    return [Traced(tracer, value) for value in tracer.emit(op, values, name)]


class Traced(torch.Tensor):
    """It passes for contiguous. What torch does with it reaches `dispatch.py`, but for the few methods here."""

    tracer: Tracer
    value: Value
    source: torch.Tensor | None = None  # the real tensor that it stands for, if that has its values still

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, tracer: Tracer, value: Value) -> Self:
        if torch.is_inference_mode_enabled():  # where it could not become the view of an ordinary tensor
            with torch.inference_mode(False):
                return cls(tracer, value)
        dtype, strides = TORCH_DTYPES[value.dtype], value.spec.strides
        self = cls._make_wrapper_subclass(cls, value.shape, strides, dtype=dtype, device=tracer.device, storage_size=0)
        self.tracer = tracer
        self.rebind(value)
        return self

    def __init__(self, tracer: Tracer, value: Value) -> None:
        """`__new__` has done it all."""

    def rebind(self, value: Value) -> None:
        self.value = value
        self.tracer.aliases.note_handle(value, self)

    @staticmethod
    def record_call(call: Call[Any]) -> list["Traced"]:
        """How a unit call, declared below the graphs, adds its node."""
        expect(call.out is None, "out", "None while a graph is traced", "a tensor")
        return record(call.op(), *call.tensors)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise AtbError(f"{AFTER_RETURN}, or in another thread")

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self.value.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.value.shape[dim]

    def numel(self) -> int:
        return self.value.spec.numel

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> "Traced":
        """Torch would not even ask, as it takes this tensor for contiguous."""
        [result] = record(Reshape(self.value.shape), self)
        self.tracer.aliases.note_may_copy(result.value, memory_format)
        return result

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Traced({self.value.spec})"

    def _refuse_values(self, *_: Any, **__: Any) -> NoReturn:
        raise AtbError(VALUE_NEEDED)

    tolist = numpy = data_ptr = __array__ = __dlpack__ = _refuse_values
