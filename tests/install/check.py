"""`make test-install`: builds the sdist, then a wheel from it, and uses that outside the checkout with no extras."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from pages import ROOT, blocks

FOLDERS = ("cmake", "graphs", "kernels", "ops", "tiling")
HEADLINE = ("pad", "rope_matrix", "norm_rope_concat", "colwise_mul", "trig")

IN_A_PLAN = """
import sys
from unittest import mock
import torch, atb_py as atb
from atb_py.kernels.cpu import _native
assert "my_gate" not in sys.modules

x, y = torch.randn(2, 5, 64)
atb.softmax(x)  # the backend tries its kernels once
formula = lambda x, y: (torch.nn.functional.rms_norm(x, [64]) * y.sigmoid()).softmax(-1)
graph = atb.graph(formula)
with mock.patch.object(_native, "Executable", wraps=_native.Executable) as native_calls:
    plan = graph.setup([x, y])
assert [launch.kernel for launch in plan.launches] == ["norm", "my_gate", "softmax"]
assert native_calls.call_count == 1
torch.testing.assert_close(graph(x, y), formula(x, y))
torch.testing.assert_close(torch.ops.atb_py.my_gate(x, y, 2.0), x * (2 * y).sigmoid())
"""


def run(*command, cwd, succeeds=True):
    """Nothing of the checkout is on the path."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout if succeeds else done.stdout + done.stderr


def pip(venv, *arguments):
    return run(sys.executable, "-m", "pip", "--python", venv / "bin/python", *arguments, cwd=venv)


def sources(*folders):
    """Without following the links in atb_py."""
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return {str(path.relative_to(ROOT)) for path in paths if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return folder


def test_the_sdist_holds_each_source_once(dist):
    with tarfile.open(*dist.glob("*.tar.gz")) as sdist:
        names = [name.partition("/")[2] for name in sdist.getnames()]
    packaged = [name for name in names if name.partition("/")[0] in ("atb_py", *FOLDERS)]
    assert sorted(packaged) == sorted(sources("atb_py", *FOLDERS))


def test_the_wheel_holds_all_under_atb_py(dist):
    with zipfile.ZipFile(*dist.glob("*.whl")) as wheel:
        names = [entry.filename for entry in wheel.infolist() if not entry.is_dir()]
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    expected = sources("atb_py") | {f"atb_py/{name}" for name in sources(*FOLDERS)}
    xsimd = [name for name in names if name.startswith("atb_py/include/xsimd/")]
    installed = [name for name in names if ".dist-info/" not in name and not name.endswith(".so") and name not in xsimd]
    assert sorted(installed) == sorted(expected)
    assert {"atb_py/include/xsimd/xsimd.hpp", "atb_py/include/xsimd/LICENSE"} < set(xsimd)
    assert {Path(name).parent for name in names if name.endswith(".so")} == {Path("atb_py/kernels/cpu")}


@pytest.fixture(scope="module")
def venv(dist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder)
    pip(folder, "install", "--no-compile", f"torch=={torch.__version__.partition('+')[0]}", *dist.glob("*.whl"))
    return folder


def test_generate_runs_from_the_base_install(venv, tmp_path):
    question = "What is the capital of France?"
    assert "Paris" in run(venv / "bin/atb", "generate", "HuggingFaceTB/SmolLM2-135M-Instruct", question, cwd=tmp_path)


def test_a_git_url_gives_the_same_package(dist, venv, tmp_path):
    """Unlike the sdist, a clone has the links in atb_py. One unoptimized library is enough to see that it runs."""
    clone, target = tmp_path / "clone", tmp_path / "target"
    for folder in ("atb_py", "licenses", *FOLDERS):
        shutil.copytree(ROOT / folder, clone / folder, symlinks=True)
    for name in (".gitignore", "CMakeLists.txt", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, clone)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
        run("git", *command.split(), cwd=clone)
    defines = ("ATB_ISAS=native", "ATB_OPTIMIZE=-O0", "CMAKE_UNITY_BUILD=ON", "CMAKE_UNITY_BUILD_BATCH_SIZE=20")
    settings = [f"--config-settings=cmake.define.{pair}" for pair in defines]
    pip(venv, "install", "--no-compile", "--no-deps", "--target", target, *settings, f"git+{clone.as_uri()}")
    with zipfile.ZipFile(*dist.glob("*.whl")) as wheel:
        expected = {name for name in wheel.namelist() if name.endswith(".py")}
    assert {str(path.relative_to(target)) for path in target.rglob("*.py")} == expected
    source = (ROOT / "examples/five_operators.py").read_text() + "print(atb.__file__)"
    assert str(target) in run(venv / "bin/python", "-c", source, cwd=target)


@pytest.fixture
def package(venv, tmp_path):
    """What `atb new-op` writes, not yet installed."""
    run(venv / "bin/atb", "new-op", "my_gate", "my gate", cwd=tmp_path)
    yield tmp_path / "my gate"
    pip(venv, "uninstall", "--yes", "my_gate")


def best_isa(venv):
    source = "from atb_py.kernels.cpu import isa; print(isa.candidates()[0].library)"
    return run(venv / "bin/python", "-c", source, cwd=venv).strip()


def libraries(venv, package):
    return {path.name for path in venv.glob(f"lib/*/site-packages/{package}/**/libkernels_*")}


def test_a_new_op_works_in_every_way(venv, package, tmp_path):
    pip(venv, "install", "--no-compile", "pytest", package)
    assert libraries(venv, "my_gate") == libraries(venv, "atb_py")
    run(venv / "bin/pytest", "-q", "tests", cwd=package)
    run(venv / "bin/python", "-c", IN_A_PLAN, cwd=tmp_path)
    [example] = blocks(ROOT / "docs/extending.md", "once it is installed")
    assert "my_gate" in run(venv / "bin/python", "-c", example, cwd=tmp_path)
    assert re.search(r"MyGate +kernel +kernel +kernel", run(venv / "bin/atb", "ops", cwd=tmp_path))
    assert re.search(r"my_gate\.calls .* ok", run(venv / "bin/atb", "check", "--only", "my_gate", cwd=tmp_path))


def test_an_editable_op_is_refused_once_its_tiling_has_changed(venv, package):
    pip(venv, "install", f"--config-settings=cmake.define.ATB_ISAS={best_isa(venv)}", "--editable", package)
    run(venv / "bin/python", "-c", IN_A_PLAN, cwd=venv)
    tiling = package / "src/my_gate/tiling/my_gate.py"
    tiling.write_text(tiling.read_text().replace("slope: float", "slope: int"))
    assert "compiled for other fields" in run(venv / "bin/python", "-c", IN_A_PLAN, cwd=venv, succeeds=False)


def test_an_op_built_for_another_interface_is_refused(venv, package):
    [header] = venv.glob("lib/*/*/atb_py/kernels/cpu/runtime/abi.h")
    text = header.read_text()
    try:
        header.write_text(re.sub(r"kInterfaceVersion = \d+", "kInterfaceVersion = 999", text))
        pip(venv, "install", f"--config-settings=cmake.define.ATB_ISAS={best_isa(venv)}", package)
    finally:
        header.write_text(text)
    message = run(venv / "bin/atb", "check", "--only", "my_gate", cwd=venv, succeeds=False)
    assert re.search("atb: the extension my_gate .* was built for version 999 of the kernel interface", message)


def test_the_headline_kernels_build_from_the_wheel_alone(venv, package):
    for name in HEADLINE:
        shutil.copy(ROOT / f"tiling/{name}.py", package / "src/my_gate/tiling")
        shutil.copy(ROOT / f"kernels/cpu/{name}.cpp", package / "src/my_gate/cpu")
    recipe = package / "CMakeLists.txt"
    recipe.write_text(recipe.read_text().replace("DESTINATION", "MATMUL DESTINATION"))
    settings = [f"--config-settings=cmake.define.{pair}" for pair in (f"ATB_ISAS={best_isa(venv)}", "ATB_OPTIMIZE=-Og")]
    pip(venv, "install", *settings, package)
    message = run(venv / "bin/atb", "ops", cwd=venv, succeeds=False)
    assert "there is already a kernel named colwise_mul" in message
