"""`atb.graph`: a FunctionGraph of the user's torch code, which follows a module's weights as they change."""

import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, TypedDict, Unpack, overload

import torch

from atb_py.errors import expect
from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.passes import Options
from atb_py.graphs.running.plan import Plan
from atb_py.graphs.running.stamps import ModuleStamp
from atb_py.graphs.tracing.dispatch import paused
from atb_py.graphs.tracing.leaks import refusing_leaks
from atb_py.graphs.tracing.tracer import MAX_NODES, current_tracer
from atb_py.kernels.packing import Wishes, bits_of


class _Watch:
    """Whether a module is still as it was when it was last traced."""

    def __init__(self, module: object) -> None:
        self._module = module if isinstance(module, torch.nn.Module) else None
        self._written = weakref.WeakSet[torch.UntypedStorage]()
        self._stamp: ModuleStamp | None = None

    def has_changed(self) -> bool:
        if self._stamp is None or self._stamp.holds():
            return False
        self._stamp = None
        return True

    @contextmanager
    def while_traced(self) -> Iterator[None]:
        """The stamp comes last, as a forward pass may set attributes of its own."""
        with _as_if_compiling(), refusing_leaks([self._module]):
            yield
        if self._module is not None:
            self._written.update(current_tracer.get().captures.written_storages())
            with paused():
                self._stamp = ModuleStamp(self._module, self._written)


@contextmanager
def _as_if_compiling() -> Iterator[None]:
    """As under torch.export, libraries then leave out their shortcuts that look at values, and nothing is compiled."""
    session = getattr(torch.compiler, "_compile_session_context", _flagged_as_compiling)
    with session(), torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
        yield


@contextmanager
def _flagged_as_compiling() -> Iterator[None]:
    """For an older torch, which has only the flag."""
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


class TorchGraph(FunctionGraph):
    def __init__(self, function: Callable[..., Any], options: Options, module: object = None) -> None:
        """`module` is the one that the function runs, if it is neither that module nor a method of it."""
        self._watch = _Watch(getattr(function, "__self__", function) if module is None else module)
        super().__init__(function, options, around=self._watch.while_traced)

    def _follow(self) -> None:
        if self._watch.has_changed():
            self._forget()

    def _run(self, static: Hashable, tensors: Sequence[Any]) -> tuple[Any, list[Any]]:
        with paused() if current_tracer.get(None) else _NOTHING:
            self._follow()
        return super()._run(static, tensors)

    def _plan_for(self, static: Hashable, items: Sequence[Any], device: Any = None) -> Plan:
        self._follow()
        return super()._plan_for(static, items, device)

    def _debug(self, static: Hashable, tensors: Sequence[Any]) -> tuple[Any, list[torch.Tensor]]:
        self._follow()
        return super()._debug(static, tensors)


_NOTHING = nullcontext()


class Choices(TypedDict, total=False):
    fuse: bool
    max_nodes: int
    strict: bool
    quantize: Literal["int8", "int4"] | None
    precision: Literal["exact", "fast"]


def wishes_for(quantize: object, precision: object) -> Wishes:
    expect(precision in ("exact", "fast"), "precision", '"exact" or "fast"', repr(precision))
    return Wishes(bits=bits_of(quantize), fast=precision == "fast")


@overload
def graph(function: Callable[..., Any] | torch.export.ExportedProgram, **choices: Unpack[Choices]) -> FunctionGraph: ...
@overload
def graph(**choices: Unpack[Choices]) -> Callable[[Callable[..., Any]], FunctionGraph]: ...
def graph(
    function: Any = None,
    *,
    fuse: bool = True,
    max_nodes: int = MAX_NODES,
    strict: bool = False,
    quantize: Literal["int8", "int4"] | None = None,
    precision: Literal["exact", "fast"] = "exact",
) -> Any:
    """Makes a fused, planned graph of a torch module, a function or an exported program, to be called as that is.

    What no kernel serves runs as a torch step, unless `strict` refuses it. `quantize="int8"` stores the weights of
    projections in 8 bits, and "int4" in 4. `precision="fast"` lets a product round its operands where the
    processor gains by it.

    The graph follows changes to a module's weights. Tensors that a plain function captures are constants, copied at
    the first call, unless the graph writes them.

    >>> fast = atb.graph(torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.GELU()), strict=True)
    >>> fast(ones(2, 8)).shape
    torch.Size([2, 4])
    >>> [launch.kernel for launch in fast.setup([ones(2, 8)]).launches]
    ['linear']
    """
    options = Options(fuse=fuse, weights=wishes_for(quantize, precision), max_nodes=max_nodes, strict=strict)
    if function is None:
        return functools.partial(
            graph, fuse=fuse, max_nodes=max_nodes, strict=strict, quantize=quantize, precision=precision
        )
    if isinstance(function, torch.export.ExportedProgram):
        function = function.module()
    expect(
        callable(function), "graph: function", "a function, a module or an exported program", type(function).__name__
    )
    return TorchGraph(function, options)
