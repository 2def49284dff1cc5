"""The stand-in for a tensor while a function is traced. It offers the common part of torch.Tensor's interface."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from atb_py.errors import AtbError, expect
from atb_py.graphs.ir.constants import Constant
from atb_py.graphs.ir.graph import Value
from atb_py.graphs.ir.sizes import Size
from atb_py.graphs.tracing.torch_functions import FUNCTIONS
from atb_py.graphs.tracing.tracer import Tracer, current_tracer
from atb_py.kernels.schedule import TORCH_DTYPES
from atb_py.ops.base import checks as check
from atb_py.ops.base.call import Call
from atb_py.ops.base.op import Op, ViewOp
from atb_py.ops.elementwise.elementwise import cast, plain, with_scalar
from atb_py.ops.linear.linear import Matmul
from atb_py.ops.movement.reshape import Expand, Reshape
from atb_py.ops.movement.slice import Narrow
from atb_py.ops.movement.split import Split
from atb_py.ops.movement.transpose import Transpose
from atb_py.ops.norms.mean import Mean
from atb_py.ops.norms.softmax import Softmax
from atb_py.tiling.base.spec import DType, Shape
from atb_py.tiling.elementwise.elementwise import Opcode

# Methods that torch would hand over with a real tensor as `self`, which they cannot index or write.
_NOT_ON_A_TENSOR = ("__getitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_COMPARISONS = (Opcode.LESS, Opcode.GREATER, Opcode.EQUAL)


class _UntraceableError(AtbError, AttributeError):
    def __init__(self, what: str) -> None:
        super().__init__(f"{what} cannot be traced into a graph; wrap that step in @atb.custom_op")


def tracer_of(values: Sequence[object]) -> Tracer | None:
    return next((value.tracer for value in values if isinstance(value, Traced)), None)


def value_of(tracer: Tracer, x: Any) -> Value:
    if not isinstance(x, Traced):
        return tracer.capture(x)
    expect(x.tracer is tracer, "a traced tensor", "one of this graph", "one of another")
    return x.value


def record(op: Op, *inputs: "Traced | torch.Tensor | Constant | None", name: str | None = None) -> list["Traced"]:
    """Adds a node to the graph that the inputs belong to."""
    tracer = tracer_of(inputs) or current_tracer.get()
    values = [None if x is None else value_of(tracer, x) for x in inputs]
    return [Traced(tracer, value) for value in tracer.emit(op, values, name)]


def _unary(opcode: Opcode) -> Callable[["Traced"], "Traced"]:
    return lambda x: record(plain(opcode), x)[0]


def _binary(opcode: Opcode, reflected: bool = False) -> Callable[[Any, Any], "Traced"]:
    def method(a: Any, b: Any) -> "Traced":
        a, b = (int(x) if isinstance(x, Size) else x for x in ((b, a) if reflected else (a, b)))
        if opcode in _COMPARISONS and isinstance(b, int | float) and a.dtype.is_floating_point:
            b = torch.tensor(b, dtype=a.dtype, device="cpu").item()  # as in torch, bfloat16(0.1) == 0.1
        if isinstance(b, int | float):
            return record(with_scalar(opcode, b), a)[0]
        if isinstance(a, int | float):
            return record(with_scalar(opcode, a, scalar_first=True), b)[0]
        return record(plain(opcode), a, b)[0]

    return method


def _in_place(opcode: Opcode) -> Callable[["Traced", Any], "Traced"]:
    """`x += y` is taken as `x = x + y`, where nobody could tell the two apart."""

    def method(self: "Traced", other: Any) -> "Traced":
        ops = [node.op for node in (self.value.producer, *self.value.users) if node]
        if not self.value.producer or any(isinstance(op, ViewOp) for op in ops):
            raise AtbError("in-place arithmetic on an input or a view cannot be traced; write x = x + y")
        result = _binary(opcode)(self, other)
        fits = result.shape == self.shape and torch.can_cast(result.dtype, self.dtype)
        expect(fits, "in-place arithmetic", f"a result that fits {self.value.spec}", result.value.spec)
        self.value = result.to(self.dtype).value
        return self

    return method


def _sizes(given: Sequence[Any]) -> Shape:
    """Sizes given one by one, or as one sequence."""
    return tuple(given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given)


class Traced:
    def __init__(self, tracer: Tracer, value: Value) -> None:
        self.tracer, self.value = tracer, value

    @staticmethod
    def record_call(call: Call[Any]) -> list["Traced"]:
        """How a unit call, declared below the graphs, adds its node."""
        expect(call.out is None, "out", "None while a graph is traced", "a tensor")
        return record(call.op(), *call.tensors)

    def _apply(self, op: Op) -> "Traced":
        return record(op, self)[0]

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> torch.dtype:
        return TORCH_DTYPES[self.value.dtype]

    @property
    def device(self) -> torch.device:
        return self.tracer.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.value.spec.numel

    def __len__(self) -> int:
        return int(self.shape[0])

    def __repr__(self) -> str:
        return f"Traced({self.value.spec})"

    __add__, __radd__, __iadd__ = _binary(Opcode.ADD), _binary(Opcode.ADD, True), _in_place(Opcode.ADD)
    __sub__, __rsub__, __isub__ = _binary(Opcode.SUB), _binary(Opcode.SUB, True), _in_place(Opcode.SUB)
    __mul__, __rmul__, __imul__ = _binary(Opcode.MUL), _binary(Opcode.MUL, True), _in_place(Opcode.MUL)
    __truediv__, __rtruediv__ = _binary(Opcode.DIV), _binary(Opcode.DIV, True)
    __itruediv__ = _in_place(Opcode.DIV)
    add, sub, mul, div = __add__, __sub__, __mul__, __truediv__
    lt = __lt__ = _binary(Opcode.LESS)
    gt = __gt__ = _binary(Opcode.GREATER)
    eq = __eq__ = _binary(Opcode.EQUAL)  # type: ignore[assignment]
    __hash__ = object.__hash__

    neg = __neg__ = _unary(Opcode.NEG)
    abs = __abs__ = _unary(Opcode.ABS)
    sin, cos, tan, tanh = map(_unary, (Opcode.SIN, Opcode.COS, Opcode.TAN, Opcode.TANH))
    exp, log, sqrt, rsqrt = map(_unary, (Opcode.EXP, Opcode.LOG, Opcode.SQRT, Opcode.RSQRT))
    sigmoid, logical_not = _unary(Opcode.SIGMOID), _unary(Opcode.NOT)

    def __ne__(self, other: object) -> Any:
        return _binary(Opcode.EQUAL)(self, other)._apply(plain(Opcode.NOT))

    def square(self) -> "Traced":
        return self * self

    def pow(self, exponent: Any) -> "Traced":
        powers: dict[Any, Callable[[Traced], Traced]] = {
            2: Traced.square,
            3: lambda x: x * x * x,
            0.5: Traced.sqrt,
            -0.5: Traced.rsqrt,
        }
        if exponent not in powers:
            raise _UntraceableError(f"the power {exponent}")
        return powers[exponent](self)

    __pow__ = pow

    def relu(self, inplace: bool = False) -> "Traced":
        expect(not inplace, "inplace", False, inplace)
        return self._apply(plain(Opcode.RELU))

    def silu(self, inplace: bool = False) -> "Traced":
        expect(not inplace, "inplace", False, inplace)
        return self._apply(plain(Opcode.SILU))

    def gelu(self, approximate: str = "none") -> "Traced":
        return self._apply(plain({"none": Opcode.GELU, "tanh": Opcode.GELU_TANH}[approximate]))

    def softmax(self, dim: int, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> "Traced":
        return self.to(dtype or self.dtype)._apply(Softmax((dim,)))

    def matmul(self, other: Any) -> "Traced":
        return record(Matmul(transpose_a=False, transpose_b=False), self, other)[0]

    __matmul__ = matmul

    def mean(self, dim: int | Sequence[int], keepdim: bool = False) -> "Traced":
        dims = _sizes([dim])
        if len(dims) != 1:
            raise _UntraceableError("a mean over several axes")
        mean = self._apply(Mean(axis := check.axis("dim", dims[0], self.ndim)))
        return mean if keepdim else mean.squeeze(axis)

    def dropout(self, p: float = 0.5, training: bool = True, inplace: bool = False) -> "Traced":
        expect(not training or p == 0, "dropout: training", False, training)
        return self

    def to(self, *targets: Any, dtype: torch.dtype | None = None, device: Any = None) -> "Traced":
        """A cast. A device may be named if it is the graph's own."""
        for target in (*targets, device):
            if isinstance(target, torch.dtype | torch.Tensor | Traced):
                dtype = getattr(target, "dtype", target)  # type: ignore[arg-type]
            elif target is not None and not (isinstance(target, str | torch.device) and self._is_on(target)):
                raise _UntraceableError(f"Tensor.to({target!r})")
        return self if dtype in (None, self.dtype) else self._apply(cast(DType.of(dtype)))

    def _is_on(self, device: str | torch.device) -> bool:
        return torch.device(device) in (self.device, torch.device(self.device.type))

    def type_as(self, other: Any) -> "Traced":
        return self.to(other.dtype)

    def clone(self) -> "Traced":
        return self._apply(plain(Opcode.COPY))

    def contiguous(self) -> "Traced":
        return self

    def reshape(self, *shape: Any) -> "Traced":
        return self._apply(Reshape(_sizes(shape)))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Traced":
        shape = self.shape or (1,)
        first, end = (check.axis("start_dim", start_dim, len(shape)), check.axis("end_dim", end_dim, len(shape)) + 1)
        return self.reshape(*shape[:first], math.prod(shape[first:end]), *shape[end:])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "Traced":
        axis = check.axis("dim", dim, self.ndim)
        sizes = [self.shape[axis] // -math.prod(sizes) if size == -1 else size for size in sizes]
        return self.reshape(*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def unsqueeze(self, dim: int) -> "Traced":
        axis = check.axis("dim", dim, self.ndim + 1)
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def squeeze(self, dim: int | None = None) -> "Traced":
        axes = range(self.ndim) if dim is None else [check.axis("dim", dim, self.ndim)]
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in axes or size != 1])

    def expand(self, *shape: Any) -> "Traced":
        wanted = _sizes(shape)
        return self._apply(Expand(tuple(self.shape[i] if n == -1 else n for i, n in enumerate(wanted, -len(wanted)))))

    def permute(self, *dims: Any) -> "Traced":
        return self._apply(Transpose(tuple(check.axis("dims", dim, self.ndim) for dim in _sizes(dims))))

    def transpose(self, dim0: int, dim1: int) -> "Traced":
        return self._apply(Transpose.swapping(self.ndim, dim0, dim1))

    def t(self) -> "Traced":
        return self.permute(range(self.ndim)[::-1])

    T = property(t)

    def split(self, split_size_or_sections: Any, dim: int = 0) -> tuple["Traced", ...]:
        sizes, extent = split_size_or_sections, self.shape[dim]
        if not isinstance(sizes, Sequence):
            sizes = [min(sizes, extent - start) for start in range(0, extent, sizes)]
        return tuple(record(Split(tuple(sizes), dim), self))

    split_with_sizes = split

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Traced", ...]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    def unbind(self, dim: int = 0) -> tuple["Traced", ...]:
        return tuple(part.squeeze(dim) for part in self.split(1, dim))

    def __getitem__(self, index: Any) -> "Traced":
        items = index if isinstance(index, tuple) else (index,)
        x, axis = self, 0
        for item in items:
            if item is Ellipsis:
                axis += self.ndim - sum(other is not None and other is not Ellipsis for other in items)
            elif item is None:
                x, axis = x.unsqueeze(axis), axis + 1
            elif isinstance(item, slice):
                x, axis = x._slice(axis, item), axis + 1
            elif type(item) in (int, Size):
                x = x._apply(Narrow(axis, item + x.shape[axis] if item < 0 else item, 1)).squeeze(axis)
            else:
                raise _UntraceableError(f"indexing by {type(item).__name__} (see atb.gather)")
        return x

    def _slice(self, axis: int, item: slice) -> "Traced":
        extent, step = self.shape[check.axis("index", axis, self.ndim)], 1 if item.step is None else item.step
        expect(step > 0, "step", "at least 1", step)

        def bound(value: Any, default: int) -> Any:
            return default if value is None else max(value + extent, 0) if value < 0 else min(value, extent)

        if item == slice(None):
            return self
        start, stop = bound(item.start, 0), bound(item.stop, extent)
        return self._apply(Narrow(axis, start, (max(stop - start, 0) + step - 1) // step, step))

    def __iter__(self) -> Any:
        return iter(self.unbind())

    def __bool__(self) -> NoReturn:
        raise _UntraceableError("a branch on a tensor's value")

    def __setitem__(self, *_: object) -> NoReturn:
        raise _UntraceableError("assignment into a tensor")

    def __getattr__(self, name: str) -> NoReturn:
        raise _UntraceableError(f"Tensor.{name}")

    @classmethod
    def __torch_function__(cls, function: Any, _types: object, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        method = vars(cls).get(name)
        if (name not in FUNCTIONS and not callable(method)) or name in _NOT_ON_A_TENSOR:
            raise _UntraceableError(f"torch's {name}")
        try:
            if callable(method):
                return method(*args, **(kwargs or {}))
            return record(*FUNCTIONS[name](*args, **(kwargs or {})))[0]
        except TypeError as error:
            raise _UntraceableError(f"torch's {name} with these arguments") from error

    # Last, as these names hide the built-in types from annotations below them.
    def half(self) -> "Traced":
        return self.to(torch.float16)

    def bfloat16(self) -> "Traced":
        return self.to(torch.bfloat16)

    def float(self) -> "Traced":
        return self.to(torch.float32)
