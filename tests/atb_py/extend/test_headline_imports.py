"""The five headline operations are written with `atb.extend` alone, which shows that it is enough."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
FIVE = ("pad", "rope_matrix", "norm_rope_concat", "colwise_mul", "trig")


def imported(path):
    """The dotted name of all that a file takes from the library."""
    names = set()
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.ImportFrom):
            names |= {f"{'atb_py.' * node.level}{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return {name for name in names if name.startswith("atb_py")}


def private_imports(path):
    public = re.findall(r"^extend\.[\w.]+", (ROOT / "tests/public_names.txt").read_text(), re.MULTILINE)
    own = (f"atb_py.ops.{Path(path).stem}.", f"atb_py.tiling.{Path(path).stem}.")
    return {name for name in imported(path) if name.removeprefix("atb_py.") not in public and not name.startswith(own)}


@pytest.mark.parametrize("name", FIVE)
@pytest.mark.parametrize("folder", ["ops", "tiling", "kernels/triton"])
def test_python(folder, name):
    assert private_imports(f"{folder}/{name}.py") == set()


@pytest.mark.parametrize("name", ["rope_matrix", "trig"])
def test_the_rules_that_match_plain_torch(name):
    assert private_imports(f"graphs/passes/{name}.py") == set()


@pytest.mark.parametrize("name", FIVE)
def test_cpp(name):
    source = (ROOT / f"kernels/cpu/{name}.cpp").read_text()
    assert re.findall(r'#include "(.*)"', source) == [f"tiling/{name}.h", "extend.h"]


def test_a_private_import_is_found():
    assert "atb_py.ops.base.op.Op" in private_imports("ops/linear/linear.py")
