"""`atb new-op`. tests/install builds what it writes, and runs that package's own tests."""

import re
import subprocess
import sys

import pytest

from pages import ROOT


def test_the_package_is_tidy_and_uses_public_names_alone(command, tmp_path):
    status, printed = command("new-op", "my_gate2", tmp_path)
    assert status == 0
    assert f"pip install {tmp_path}" in printed.out
    for check in (["check", "--select", "F"], ["format", "--check", "--line-length", "120"]):
        subprocess.run([sys.executable, "-m", "ruff", *check, "--isolated", "--no-cache", tmp_path], check=True)
    public = set(re.findall(r"^extend\.[\w.]+", (ROOT / "tests/public_names.txt").read_text(), re.MULTILINE))
    sources = "".join(path.read_text() for path in tmp_path.rglob("*.py"))
    imports = re.findall(r"^from atb_py\.(\S+) import (.*)", sources, re.MULTILINE)
    assert {f"{module}.{name}" for module, names in imports for name in names.split(", ")} < public
    assert "class MyGate2Tiling" in (tmp_path / "src/my_gate2/tiling/my_gate2.py").read_text()


def test_the_manual_quotes_the_package_as_it_is(command, tmp_path):
    command("new-op", "my_gate", tmp_path)
    quotes = re.findall(r'```\w+ title="(\S+)"\n(.*?)```', (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    assert quotes
    for path, quote in quotes:
        assert " ".join(quote.split()) in " ".join((tmp_path / path).read_text().split())


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        *[(name, "lower-case words") for name in ("", "MyGate", "my-gate", "2gate", "gate_", "../up", "a\n", "a" * 41)],
        *[(name, "Python uses") for name in ("class", "none")],
        *[(name, "an operation of atb-py") for name in ("pad", "strided_copy", "cumsum", "rope_q")],
        *[(name, "the package's own code") for name in ("fusion", "spec", "size", "call", "range")],
        *[(name, "an installed module") for name in ("json", "numpy", "atb_py")],
    ],
)
def test_a_bad_name_is_refused_and_nothing_is_written(command, tmp_path, name, reason):
    status, _ = command("new-op", name, tmp_path / "new")
    assert re.match(f"atb: NAME: expected .*{reason}", status)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("folder", [".", ".hidden"])
def test_a_folder_that_is_not_empty_or_a_file_is_refused(command, tmp_path, folder):
    (tmp_path / ".hidden").write_text("mine")
    status, _ = command("new-op", "my_gate", tmp_path / folder)
    assert status.startswith("atb: FOLDER: expected a new or empty folder")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
