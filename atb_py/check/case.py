"""What a case is, and how its tensors are made."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from atb_py import extensions
from atb_py.check import cases
from atb_py.graphs.operation import Operation
from atb_py.ops.base.param import Param

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

# padded: a view with an offset and gaps, among NaNs. reversed: the first axis is the fastest.
Layout = Literal["dense", "padded", "reversed"]
LAYOUTS: tuple[Layout, ...] = ("dense", "padded", "reversed")


class Case:
    """`function(*tensors, **options)` is a unit call, a graph, or a Param, which takes its tensors in a list.

    `quantized` allows an int8 result to be one step off, as a value next to a tie may round either way.
    `written` numbers the tensors that a Param writes and does not give, so that they are compared too.

    >>> case = Case("an odd width", atb.rms_norm, ones(3, 7), ones(7), eps=1e-6)
    """

    def __init__(
        self,
        name: str,
        function: Any,
        *tensors: torch.Tensor | None,
        exact: bool = False,
        quantized: bool = False,
        written: Sequence[int] = (),
        **options: Any,
    ) -> None:
        self.name, self.tensors, self.exact, self.quantized = name, tensors, exact, quantized
        self.param = function if isinstance(function, Param) else None
        self.function: Callable[..., Any] = (
            partial(function, **options) if callable(function) else _forward(function, written)
        )


def _forward(param: Param, written: Sequence[int]) -> Callable[..., Any]:
    operation = Operation(param)
    return lambda *tensors: [*operation.forward(tensors), *(tensors[i] for i in written)]


@dataclass
class Tensors:
    """Makes a case's seeded tensors, in the dtype and the layout under test.

    >>> t = Tensors(torch.float16, torch.device("cpu"), "reversed")
    >>> t(2, 3).dtype, t(2, 3).stride()
    (torch.float16, (1, 2))
    """

    dtype: torch.dtype
    device: torch.device
    layout: Layout = "dense"

    def __post_init__(self) -> None:
        self.random = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or self.dtype
        values = torch.randn(shape, generator=self.random, dtype=torch.promote_types(dtype, torch.float32))
        return self.place((values * scale).to(dtype))

    def floats(self, values: Any) -> torch.Tensor:
        return self.place(torch.as_tensor(values).to(self.dtype))

    def ints(self, values: Any, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return self.place(torch.as_tensor(values).to(dtype))

    def below(self, limit: int, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return self.ints(torch.randint(limit, shape, generator=self.random), dtype)

    def int8s(self, *shape: int) -> torch.Tensor:
        return self.ints(torch.randint(-128, 128, shape, generator=self.random), torch.int8)

    def scales(self, size: float, *shape: int) -> torch.Tensor:
        """In fp32, between `size` and twice that."""
        return self.place(size * (1 + torch.rand(shape, generator=self.random)))

    def place(self, values: torch.Tensor) -> torch.Tensor:
        if self.layout == "dense" or values.dim() == 0:
            return values.to(self.device)
        if self.layout == "reversed":
            axes = list(reversed(range(values.dim())))
            return values.permute(axes).contiguous().to(self.device).permute(axes)
        filler = torch.nan if values.is_floating_point() else 113
        whole = torch.full([size + 2 for size in values.shape], filler, device=self.device).to(values.dtype)
        return whole[(slice(1, -1),) * values.dim()].copy_(values)


Make = Callable[[Tensors], Iterable[Case]]


class Group(NamedTuple):
    name: str
    dtypes: Sequence[torch.dtype]
    make: Make


def group(*dtypes: torch.dtype) -> Callable[[Make], Group]:
    """Declares a function that yields cases, for these dtypes or for all the float ones.

    >>> @group(torch.float32)
    ... def waves(t):
    ...     yield Case("a row", atb.trig, t(9))
    """
    return lambda make: Group(make.__name__, dtypes or FLOATS, make)


def groups() -> list[Group]:
    """The library's, and then those of extensions."""
    modules = [
        importlib.import_module(f"{cases.__name__}.{found.name}") for found in pkgutil.iter_modules(cases.__path__)
    ]
    own = [value for module in modules for value in vars(module).values() if isinstance(value, Group)]
    return own + [
        value._replace(name=f"{extension.package}.{value.name}")
        for extension in extensions.installed()
        for value in extension.members("cases")
        if isinstance(value, Group)
    ]
