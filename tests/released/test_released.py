"""Programs that were written for version 0.1.0 still work.

This folder holds that release's public names, its examples and the code of its manual. They are never edited.
"""

import ast
import json
import re
import runpy
from pathlib import Path

import pytest

from pages import ROOT, blocks, run

HERE = Path(__file__).parent


def changed(pattern, folder, read):
    """Other tests run the present manual and examples, and so cover whatever is still as it was released."""
    for released in sorted(HERE.glob(pattern)):
        present = (ROOT if released.name == "README.md" else ROOT / folder) / released.name
        if not present.exists() or read(present) != read(released):
            yield pytest.param(released, id=released.name)


@pytest.mark.parametrize("page", list(changed("manual/*.md", "docs", lambda page: [*map(str.strip, blocks(page))])))
def test_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page)


@pytest.mark.parametrize("example", list(changed("examples/*.py", "examples", Path.read_text)))
def test_example(example, capsys):
    runpy.run_path(str(example))
    assert capsys.readouterr().out


def promises(line):
    """What a line of public_names.txt lets a program rely on."""
    name, rest = re.fullmatch(r"(atb(?: bench)?(?: \w[\w-]*)?|(?:\(\.\.\.\)|[\w.])+)(.*)", line).groups()
    if rest.startswith("("):
        parts = parameters(ast.parse(f"def _{rest}: ...").body[0].args)
    elif rest.startswith(": {"):  # a Param's fields, which may be given by position
        parts = [f"{place}: {field}" for place, field in enumerate(json.loads(rest[1:]).items())]
    else:  # an enum's members, or a command's arguments
        parts = rest.removeprefix(":").split()
    return {name, *(f"{name} {part}" for part in parts)}


def parameters(found):
    """Each with its default, and with its place if it has one. A new one that is required breaks old calls."""
    defaults = [None] * (len(found.args) - len(found.defaults)) + found.defaults + found.kw_defaults
    places = [*range(len(found.args)), *["keyword"] * len(found.kwonlyargs)]
    named = list(zip(places, found.args + found.kwonlyargs, defaults, strict=True))
    yield from (f"{place}: {argument.arg}={default and ast.unparse(default)}" for place, argument, default in named)
    yield f"requires {[argument.arg for _, argument, default in named if not default]}"
    yield from (stars for stars, argument in (("*", found.vararg), ("**", found.kwarg)) if argument)


def broken(released, present):
    before, now = (set().union(*map(promises, text.splitlines())) for text in (released, present))
    return sorted(before - now)


def test_public_names():
    """test_public_names.py holds the present record to the library itself."""
    assert broken((HERE / "public_names.txt").read_text(), (ROOT / "tests/public_names.txt").read_text()) == []


@pytest.mark.parametrize(
    ("released", "extended", "breaking"),
    [
        ("f(x, eps=1)", "f(x, eps=1, *, out=None)", "f(x, out=None, eps=1)"),
        ("f(x, *, eps=1)", "f(x, *, out=None, eps=1)", "f(x, *, eps=2)"),
        ("graph(...).f(x)", "graph(...).f(x, y=0)", "graph(...).f(x, y)"),
        ('P: {"a": 0}', 'P: {"a": 0, "b": 0}', 'P: {"b": 0, "a": 0}'),
        ("E: A=0", "E: A=0 B=1", "E: B=0 A=1"),
        ("atb check --only", "atb check --full --only", "atb check --full"),
    ],
)
def test_a_line_may_be_extended_but_not_changed(released, extended, breaking):
    assert not broken(released, extended)
    assert broken(released, breaking)
