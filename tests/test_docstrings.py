"""Every public name has a docstring with an example, and the example gives what it shows.

One that needs a model, several processes or Triton says so in a comment, `# needs ...`, and is only compiled.
"""

import ast
import doctest
import importlib
import inspect
from enum import Enum
from pathlib import Path

import pytest
import torch

import atb_py as atb
from atb_py.kernels.cpu.memory import Arena

EXTEND = [importlib.import_module(f"atb_py.extend.{name}") for name in ("calls", "fusion", "op", "testing", "tiling")]
EXTEND_NAMES = {name: getattr(module, name) for module in EXTEND for name in module.__all__}
NAMESPACE = {"atb": atb, "torch": torch, "ones": torch.ones, "tensor": torch.tensor, "zeros": torch.zeros}
WITHOUT_DOCSTRING = ("Indices", "Outputs", "PANEL")  # two type aliases and a number, which have no __doc__


def parsed(module):
    return ast.parse(Path(atb.__file__).parents[1].joinpath(*module.split(".")).with_suffix(".py").read_text()).body


def triton_docstrings():
    """From the source, as these modules cannot be imported here."""
    for imported in (node for node in parsed("atb_py.extend.triton") if isinstance(node, ast.ImportFrom)):
        defined = {getattr(node, "name", None): node for node in parsed(imported.module)}
        for alias in imported.names:
            yield f"extend.triton.{alias.name}", ast.get_docstring(defined[alias.name])


def docstrings():
    for name in atb.__all__:
        if name != "extend" and not isinstance(value := getattr(atb, name), Enum):  # a member has its enum's
            yield name, value.__doc__
    yield from (
        (f"extend.{name}", value.__doc__) for name, value in EXTEND_NAMES.items() if name not in WITHOUT_DOCSTRING
    )
    yield from triton_docstrings()


DOCSTRINGS = {name: inspect.cleandoc(text or "") for name, text in docstrings()}


def mistakes(name, docstring):
    namespace = NAMESPACE | {"__name__": "__main__"} | (EXTEND_NAMES if name.startswith("extend.") else {})
    test = doctest.DocTestParser().get_doctest(docstring, namespace, name, None, 0)
    if not test.examples or docstring.startswith(">>>"):
        return "expected a description, and then an example"
    report = []
    if "# needs " in docstring:
        compile("".join(example.source for example in test.examples), name, "exec")
    else:
        doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=report.append)
    return "".join(report)


@pytest.mark.parametrize("name", DOCSTRINGS)
def test_example(name, monkeypatch):
    monkeypatch.setattr(Arena, "least_size", Arena.least_size)  # which set_buffer_size changes
    report = mistakes(name, DOCSTRINGS[name])
    assert not report, report


def test_a_missing_or_wrong_example_is_found():
    assert "expected a description" in mistakes("swiglu", "It has none.")
    assert "torch.Size([2])" in mistakes("swiglu", "Halves.\n\n>>> atb.swiglu(ones(4)).shape\ntorch.Size([4])")
