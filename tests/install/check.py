"""`make test-install`: builds the sdist, then a wheel from it, and uses that outside the checkout with no extras."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
FOLDERS = ("graphs", "kernels", "ops", "tiling")


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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
    expected = sources("atb_py") | {f"atb_py/{name}" for name in sources(*FOLDERS) if not name.endswith((".cpp", ".h"))}
    installed = [name for name in names if ".dist-info/" not in name and not name.endswith(".so")]
    assert sorted(installed) == sorted(expected)
    assert {Path(name).parent for name in names if name.endswith(".so")} == {Path("atb_py/kernels/cpu")}


def test_generate_runs_from_the_base_install(dist, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    python, atb = tmp_path / "venv/bin/python", tmp_path / "venv/bin/atb"
    same_torch = f"torch=={torch.__version__.partition('+')[0]}"
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-compile", same_torch, *dist.glob("*.whl"), cwd=tmp_path)
    question = "What is the capital of France?"
    assert "Paris" in run(atb, "generate", "HuggingFaceTB/SmolLM2-135M-Instruct", question, cwd=tmp_path)
