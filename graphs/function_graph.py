"""An Operation traced from a Python function."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from atb_py.errors import AtbError, expect
from atb_py.graphs.inspection.explain import Explanation
from atb_py.graphs.ir.constants import Snapshots
from atb_py.graphs.operation import Operation
from atb_py.graphs.passes import Options
from atb_py.graphs.planning.function import Function
from atb_py.graphs.running.plan import Plan
from atb_py.graphs.tracing import nesting
from atb_py.graphs.tracing.changes import Arguments, Changes
from atb_py.graphs.tracing.leaks import refusing_leaks

_Context = Callable[[], AbstractContextManager[None]]


class FunctionGraph(Operation):
    """Called like the function. Arguments other than tensors are fixed in the plan: each value gets its own."""

    def __init__(
        self,
        function: Callable[..., Any],
        options: Options,
        varying: dict[str, dict[int, str]] | None = None,
        around: _Context = nullcontext,
    ) -> None:
        """Each trace of the function happens within `around()`."""
        functools.update_wrapper(self, function, updated=())
        names = _positional_names(function.forward if isinstance(function, torch.nn.Module) else function)
        name = getattr(function, "__name__", type(function).__name__)
        self._function = Function(name, names, lambda _: (None, ()), options=options, varying=varying or {})
        self._source = function, around
        self._forget()

    def _forget(self) -> None:
        """Starts without plans, and without copies of the captured tensors."""
        base = replace(self._function, snapshots=Snapshots())
        self._adopt(base, 0, specialize=functools.partial(_specialize, base, *self._source))

    @property
    def output_num(self) -> int:
        """The number of tensors that the last call gave; 0 before the first."""
        return self._output_num

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Any] = []
        structure, results = self._run(_static(args, kwargs, tensors), tensors)
        self._output_num = len(results)
        return _deliver(structure, results, (args, kwargs))

    def __get__(self, instance: object, _owner: type) -> Any:
        """As a method, it takes `self` for one more fixed argument."""
        return self if instance is None else functools.partial(self, instance)

    def explain(self, *inputs: Any, **kwargs: Any) -> Explanation:
        tensors: list[Any] = []
        static = _static(inputs, kwargs, tensors)
        return Explanation(self._plan_for(static, tensors), tensors)

    def _setup(self, *args: Any, **kwargs: Any) -> Plan:
        """As `setup`, for a call that also has arguments by name."""
        tensors: list[Any] = []
        return self._plan_for(_static(args, kwargs, tensors), tensors)

    def debug(self, *inputs: Any, **kwargs: Any) -> Any:
        tensors: list[Any] = []
        structure, results = self._debug(_static(inputs, kwargs, tensors), tensors)
        return _deliver(structure, results, (inputs, kwargs))

    def _check_count(self, inputs: Sequence[Any]) -> None:
        """Python does, when the function is called."""

    def _arguments(self, inputs: Any) -> tuple[Hashable, list[Any]]:
        expect(isinstance(inputs, list | tuple), f"{self.name}: inputs", "a list of tensors", type(inputs).__name__)
        tensors: list[Any] = []
        return _static(tuple(inputs), {}, tensors), tensors


def _static(args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Any]) -> nesting.Structure:
    """All that a call's plan depends on but its tensors, which are appended."""
    structure = nesting.flatten((args, kwargs), tensors)
    if not torch._C._is_any_autocast_enabled():
        return structure
    kinds = filter(torch.is_autocast_enabled, torch._C._autocast_supported_devices())
    return *structure, *((kind, torch.get_autocast_dtype(kind)) for kind in kinds)


def _deliver(structure: Any, results: Sequence[Any], arguments: Any) -> Any:
    if type(structure) is Changes:
        return structure.deliver(arguments, results)
    return nesting.unflatten(structure, iter(results))


def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # torch's built-in functions have no signature
        return []
    return [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


def _specialize(
    base: Function, function: Callable[..., Any], around: _Context, structure: nesting.Structure
) -> Function:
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
        given, results = Arguments((args, kwargs)), list[Any]()
        with around(), refusing_leaks(given.objects()):
            result = function(*args, **kwargs)
        return given.structure(result, results, base.name), results

    return replace(base, input_names=names, body=body)
