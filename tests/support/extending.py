"""Makes a package look installed as an extension, without pip and so without its C++ kernels."""

import contextlib
import sys

from atb_py import extensions
from atb_py.cli.new_op import new_op
from atb_py.graphs import passes
from atb_py.kernels import devices, triton


def declare(folder, package):
    """Writes the entry point, for a package in `folder`."""
    info = folder / f"{package}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {package}-dist\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[atb_py.extensions]\n{package} = {package}\n")


@contextlib.contextmanager
def installed(monkeypatch, folder, package):
    declare(folder, package)
    monkeypatch.syspath_prepend(folder)
    _forget()
    try:
        yield
    finally:
        _forget()
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]


def new_op_installed(monkeypatch, folder, name):
    """Its torch operator stays defined, so a name serves once in a process."""
    new_op(name, folder)
    return installed(monkeypatch, folder / "src", name)


def _forget():
    for cached in (extensions.installed, devices.backend_for, triton.modules, passes._extension_rules):
        cached.cache_clear()
