"""transformers copies its modules from one model to the next, so a copy is known by its code."""

import importlib
import inspect
from types import CodeType, FunctionType
from typing import Any

import torch


def copies(module: object, family: str, name: str) -> bool:
    """Whether it has the methods of that family's class, whatever its constructor does."""
    try:
        kind = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)
    except (ImportError, AttributeError):  # in an older transformers
        return False
    methods = {key: value for key, value in vars(kind).items() if inspect.isfunction(value) and key != "__init__"}
    return all(is_copy(getattr(type(module), key, None), method) for key, method in methods.items())


def is_copy(function: object, original: object) -> bool:
    """The functions of its own file that it calls must be copies too."""
    return callable(function) and _outline(function, set()) == _outline(original, set())


def _outline(function: Any, seen: set[str]) -> object:
    function = inspect.unwrap(function)
    if not isinstance(function, FunctionType):
        return function
    names = [name for name in function.__code__.co_names if name not in seen]
    seen.update(names)
    called = (f for name in names for f in _behind(function.__globals__.get(name)))
    helpers = [f for f in called if isinstance(f, FunctionType) and f.__module__ == function.__module__]
    return _code(function.__code__, function.__doc__), function.__defaults__, [_outline(f, seen) for f in helpers]


def _behind(called: object) -> list[object]:
    """A function that a kernel from the hub may replace is wrapped in a module, whose forward closes over it."""
    if not isinstance(called, torch.nn.Module):
        return [called]
    return list(inspect.getclosurevars(type(called).forward).nonlocals.values())


def _code(code: CodeType, docstring: str | None = None) -> object:
    constants = (None if constant is docstring else constant for constant in code.co_consts)
    return code.co_code, code.co_names, [_code(x) if isinstance(x, CodeType) else x for x in constants]
