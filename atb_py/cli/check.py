"""`atb check`."""

import faulthandler
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Annotated, Any, TextIO

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from atb_py.cli.loading import Device
from atb_py.errors import AtbError, expect, printable
from atb_py.kernels.devices import backend_for, find_device

_PACKAGES = ("atb-py", "torch", "triton", "triton-ascend", "torch-npu")


def check(
    device: Device = "cpu",
    only: Annotated[str, typer.Option(help="Run only the groups whose names hold this.")] = "",
    full: Annotated[bool, typer.Option(help="Run each case in every dtype and layout, not in one.")] = False,
    report: Annotated[Path | None, typer.Option(help="The file to write, by default atb-check-DEVICE.txt.")] = None,
) -> None:
    """Hold every operation, and small models, to float64 references on a device. Attach the file to a bug report."""
    from atb_py.check.suite import Suite

    found, suite = find_device(device), Suite(device, full=full)
    names = [name for name in suite.names if only.lower() in name]
    expect(names, "--only", f"a part of one of {', '.join(suite.names)}", repr(only))

    report = report or Path(f"atb-check-{found.type}.txt")
    table, problems = Table("group", "cases", "worst error / tolerance", "result", box=box.MARKDOWN), []
    with _writing(report) as file:
        print(machine := _machine(found), torch.__config__.show(), sep="\n\n", file=file)
        with Console(stderr=True).status("") as status:
            for name in names:
                status.update(f"Checking {name}")
                print(f"Checking {name}", file=file)
                outcomes, failed = [], 0
                for outcome in suite.run(name):
                    outcomes.append(outcome.error)
                    if outcome.problem:
                        problems.append(printable(f"{name}: {outcome.case}: {outcome.problem}"))
                        print(problems[-1], printable(outcome.trace), sep="\n", file=file)
                        failed += 1
                worst = f"{max(outcomes, default=0):.2f}"
                table.add_row(name, str(len(outcomes)), worst, f"{failed} FAILED" if failed else "ok")
        for console in (Console(), Console(file=file)):
            console.out(machine, highlight=False)
            console.print(table)
            console.out("\n".join(problems) or "All passed.", highlight=False)
    print(f"The report is in {printable(str(report))}")
    raise typer.Exit(bool(problems))


@contextmanager
def _writing(path: Path) -> Iterator[TextIO]:
    """Line by line, with every warning, so that even a crash leaves its place and all that came before."""
    try:
        file = path.open("w", buffering=1, encoding="utf-8")
    except OSError as error:
        raise AtbError(f"--report: cannot write {path}: {error.strerror}") from None
    ours, show = not faulthandler.is_enabled(), warnings.showwarning

    def note(message: Warning | str, *place: Any, **more: Any) -> None:
        print(f"Warning: {message}", file=file)
        show(message, *place, **more)

    with file, warnings.catch_warnings():
        warnings.showwarning = note
        if ours:
            faulthandler.enable(file)
        try:
            yield file
        finally:
            if ours:
                faulthandler.disable()


def _machine(device: torch.device) -> str:
    parts = [backend_for(device).description, backend_for(device).hardware()]
    parts.append(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            parts.append(f"{package} {version(package)}")
    return ", ".join(parts)
