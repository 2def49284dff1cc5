"""`@atb.graph`: an Operation traced from a Python function."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, overload

import torch

from atb_py.errors import AtbError, expect
from atb_py.graphs.inspection.explain import Explanation
from atb_py.graphs.operation import Operation
from atb_py.graphs.passes import Options
from atb_py.graphs.planning.function import Function
from atb_py.graphs.tracing import nesting
from atb_py.graphs.tracing.tracer import MAX_NODES


class FunctionGraph(Operation):
    """Called like the function. Arguments other than tensors are fixed in the plan: each value gets its own."""

    def __init__(
        self, function: Callable[..., Any], options: Options, varying: dict[str, dict[int, str]] | None = None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        names = _positional_names(function.forward if isinstance(function, torch.nn.Module) else function)
        name = getattr(function, "__name__", type(function).__name__)
        base = Function(name, names, lambda _: (None, ()), options=options, varying=varying or {})
        self._adopt(base, 0, specialize=functools.partial(_specialize, base, function))

    @property
    def output_num(self) -> int:
        """The number of tensors that the last call gave; 0 before the first."""
        return self._output_num

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Any] = []
        structure, results = self._run(nesting.flatten((args, kwargs), tensors), tensors)
        self._output_num = len(results)
        return nesting.unflatten(structure, iter(results))

    def __get__(self, instance: object, _owner: type) -> Any:
        """As a method, it takes `self` for one more fixed argument."""
        return self if instance is None else functools.partial(self, instance)

    def explain(self, *inputs: Any, **kwargs: Any) -> Explanation:
        tensors: list[Any] = []
        static = nesting.flatten((inputs, kwargs), tensors)
        return Explanation(self._plan_for(static, tensors), tensors)

    def debug(self, *inputs: Any, **kwargs: Any) -> Any:
        tensors: list[Any] = []
        structure, results = self._debug(nesting.flatten((inputs, kwargs), tensors), tensors)
        return nesting.unflatten(structure, iter(results))

    def _check_count(self, inputs: Sequence[Any]) -> None:
        """Python does, when the function is called."""

    def _arguments(self, inputs: Any) -> tuple[Hashable, list[Any]]:
        expect(isinstance(inputs, list | tuple), f"{self.name}: inputs", "a list of tensors", type(inputs).__name__)
        tensors: list[Any] = []
        return nesting.flatten((tuple(inputs), {}), tensors), tensors


def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # torch's built-in functions have no signature
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _specialize(base: Function, function: Callable[..., Any], structure: nesting.Structure) -> Function:
    """The function for arguments nested in this way."""
    (_, positional), (_, named) = structure[1]
    labels = [*base.input_names, *(f"argument {i}" for i in range(len(base.input_names), len(positional)))]
    arguments, names = [*zip(labels, positional, strict=False), *named], []
    for label, argument in arguments:
        for path, leaf in nesting.leaves(argument, label):
            if not nesting.is_hashable(leaf):
                raise AtbError(f"{base.name}: {path}: expected a tensor or a hashable value, got {leaf[0].__name__}")
            names += [path] if leaf is None else []

    def body(inputs: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        args, kwargs = nesting.unflatten(structure, iter(inputs))
        results: list[Any] = []
        nested = nesting.flatten(function(*args, **kwargs), results)
        given = iter(inputs)
        for (label, argument), value in zip(arguments, [*args, *kwargs.values()], strict=True):
            nesting.check_unchanged(value, argument, given, f"{base.name}: {label}")
        return nesting.fixed(nested, base.name), results

    return replace(base, input_names=names, body=body)


@overload
def graph(function: Callable[..., Any], *, fuse: bool = True, max_nodes: int = MAX_NODES) -> FunctionGraph: ...
@overload
def graph(*, fuse: bool = True, max_nodes: int = MAX_NODES) -> Callable[[Callable[..., Any]], FunctionGraph]: ...
def graph(function: Callable[..., Any] | None = None, *, fuse: bool = True, max_nodes: int = MAX_NODES) -> Any:
    """Makes a fused, planned graph of a function of unit calls and tensor arithmetic.

    Tensors that the function captures are constants, copied at the first call, unless the graph writes them.
    """
    if function is None:
        return functools.partial(graph, fuse=fuse, max_nodes=max_nodes)
    expect(callable(function), "graph: function", "a function", type(function).__name__)
    return FunctionGraph(function, Options(fuse=fuse, max_nodes=max_nodes))
