"""Programs are written against public_names.txt, so a line there may be added or extended, but never taken away.

`python tests/test_public_names.py` prints the present lines.
"""

import ast
import importlib
import inspect
import pkgutil
from enum import Enum
from pathlib import Path

import typer.main

import atb_py as atb
from atb_py.cli import app
from atb_py.graphs.function_graph import FunctionGraph
from atb_py.graphs.inspection.explain import Explanation
from atb_py.ops.base.param import Fields

NOT_MADE_BY_USERS = (atb.AtbError, atb.Node, atb.Plan, FunctionGraph, Explanation)


def signature(function):
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if not p.name.startswith("_")]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def lines_of(name, value):
    if not isinstance(value, type):
        yield name + (signature(value) if callable(value) and inspect.isroutine(value) else "")
    elif issubclass(value, Enum):
        yield f"{name}: {' '.join(f'{key}={member.value}' for key, member in value.__members__.items())}"
    else:
        if issubclass(value, Fields):
            yield repr(value()).replace(value.__name__, name, 1)
        else:
            yield name + ("" if value in NOT_MADE_BY_USERS else signature(value))
        ours = {key for base in value.__mro__ if base.__module__.startswith("atb_py") for key in vars(base)}
        for key in sorted(key for key in ours if not key.startswith(("_", "model_"))):  # the second are pydantic's
            yield from lines_of(f"{name}.{key}", getattr(value, key))


def command_lines(name, command):
    yield " ".join([name, *(flag for p in command.params for flag in p.opts + p.secondary_opts)])
    for key, inner in getattr(command, "commands", {}).items():
        yield from command_lines(f"{name} {key}", inner)


def extend_lines():
    for module in pkgutil.iter_modules(atb.extend.__path__):
        prefix = f"extend.{module.name}"
        if module.name == "triton":  # which cannot be imported here
            *_, exports = ast.parse(Path(atb.extend.__file__).with_name("triton.py").read_text()).body
            yield from (f"{prefix}.{name}" for name in ast.literal_eval(exports.value))
        else:
            found = importlib.import_module(f"atb_py.{prefix}")
            yield from (line for name in found.__all__ for line in part_lines(f"{prefix}.{name}", getattr(found, name)))


def part_lines(name, value):
    """Of a class, the name alone: most members are private, and the manual lists the others."""
    yield name + (signature(value) if inspect.isfunction(value) else "")
    for key, inner in vars(value).items() if inspect.ismodule(value) else ():
        if inspect.isfunction(inner) and inner.__module__ == value.__name__ and not key.startswith("_"):
            yield f"{name}.{key}{signature(inner)}"


def public_names():
    for name in atb.__all__:
        if not isinstance(value := getattr(atb, name), Enum):
            yield from lines_of(name, value)
    yield from lines_of("graph(...)", FunctionGraph)
    yield from lines_of("explain(...)", Explanation)
    yield from extend_lines()
    yield from command_lines("atb", typer.main.get_command(app))


def test_the_public_names_are_those_on_record():
    assert list(public_names()) == Path(__file__).with_name("public_names.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*public_names(), sep="\n")
