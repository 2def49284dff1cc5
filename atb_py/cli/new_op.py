"""`atb new-op`."""

import ast
import importlib.util
import keyword
import re
import shlex
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import torch
import typer

import atb_py
from atb_py.errors import AtbError, expect, printable
from atb_py.tiling.base.headers import tilings

_TEMPLATE = Path(__file__).with_name("template")
_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_LONGEST = 40
_FILE_NAMES = {"cases", "cpu", "fusion", "op", "spec", "tests", "tiling", "triton"}  # in the package, or generated


def new_op(
    name: Annotated[str, typer.Argument(help="Of the package, its unit call and its kernels, such as my_gate.")],
    folder: Annotated[Path, typer.Argument(help="Where to write the package. It must be new or empty.")],
) -> None:
    """Write a package with one working operation, to install and then to make your own."""
    _check_name(name)
    is_free = not any(folder.iterdir()) if folder.is_dir() else not folder.exists()
    expect(is_free, "FOLDER", "a new or empty folder", repr(str(folder)))
    for path, text in _render(name).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, "utf-8")
    place = printable(shlex.quote(str(folder.absolute())))
    typer.echo(f"Wrote {name}. To build it and test it:\n\n  pip install {place}\n  pytest {place}/tests")


def _render(name: str) -> dict[Path, str]:
    import jinja2

    engine = jinja2.Environment(keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    values = {"name": name, "Name": _class_name(name), "version": version("atb-py")}
    return {
        _destination(source, name): engine.from_string(source.read_text("utf-8")).render(values)
        for source in _TEMPLATE.rglob("*.jinja")
    }


def _destination(source: Path, name: str) -> Path:
    return Path(str(source.relative_to(_TEMPLATE).with_suffix("")).replace("NAME", name))


def _class_name(name: str) -> str:
    return "".join(word.capitalize() for word in name.split("_"))


def _check_name(name: str) -> None:
    is_plain = _NAME.fullmatch(name) and len(name) <= _LONGEST
    expect(
        is_plain, "NAME", f"up to {_LONGEST} characters of lower-case words joined by _, such as my_gate", repr(name)
    )
    if owner := _owner(name):
        raise AtbError(f"NAME: expected a free name, got {name!r}, which {owner} uses")


def _owner(name: str) -> str | None:
    title = _class_name(name)
    if keyword.iskeyword(name) or keyword.iskeyword(title):
        return "Python"
    is_kernel = any(tiling.kernel == name for tiling in tilings())
    if is_kernel or hasattr(torch.ops.atb_py, name) or hasattr(atb_py, f"{title}Param"):
        return "an operation of atb-py"
    if {name, title, f"{title}Param", f"{title}Tiling"} & (_FILE_NAMES | _template_names()):
        return "the package's own code"
    # Any folder on the path has a spec, but one without an origin.
    if (spec := importlib.util.find_spec(name)) and spec.origin:
        return "an installed module"
    return None


def _template_names() -> set[str]:
    trees = [ast.parse(text) for path, text in _render("a_0_a").items() if path.suffix == ".py"]
    return {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
