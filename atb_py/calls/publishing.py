"""Turns a declared call into the function that users call."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from atb_py.calls.operators import define_operators
from atb_py.calls.recording import Recorder
from atb_py.graphs.running.units import run
from atb_py.graphs.tracing.traced import tracer_of
from atb_py.ops.base.call import UnitCall

_P = ParamSpec("_P")
_R = TypeVar("_R")

# By name, those of other packages too.
PUBLISHED: dict[str, Callable[..., Any]] = {}

# torch.export and fake tensors work by dispatch modes. Unlike `is_compiling`, this count is the thread's own.
_dispatch_modes = torch._C._len_torch_dispatch_stack


def publish(declared: UnitCall[_P, _R]) -> Callable[_P, _R]:
    """Defines the call's torch operators, and gives its function. As a decorator, it goes above `@unit_call()`.

    >>> my_gate = publish(op.my_gate)  # needs a package of your own, whose __init__.py this is
    """
    describe, shaped = declared.describe, declared.shaped

    @functools.wraps(describe)
    def function(*args: Any, **kwargs: Any) -> Any:
        call = describe(*args, **kwargs)
        if (is_dynamo_compiling() or _dispatch_modes()) and not tracer_of(call.tensors):
            return shaped(recorder.record(args, kwargs, call.out))
        return shaped(run(call))

    recorder = Recorder(declared, define_operators(declared, function))
    function.__signature__ = declared.signature  # type: ignore[attr-defined]
    # Dynamo limits its compilations for each code object, which all the calls would otherwise share.
    function.__code__ = function.__code__.replace(co_name=declared.name)  # type: ignore[attr-defined]
    PUBLISHED[declared.name] = function
    return function


def publish_all(namespace: dict[str, Any]) -> None:
    """Replaces each declared call among a module's globals with its function."""
    for name, value in list(namespace.items()):
        if isinstance(value, UnitCall):
            namespace[name] = publish(value)
            namespace[name].__module__ = namespace["__name__"]  # where pickle will look for it
