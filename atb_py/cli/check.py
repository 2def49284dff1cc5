"""`atb check`."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from atb_py.cli.loading import Device
from atb_py.errors import expect, printable
from atb_py.kernels.devices import backend_for, find_device

_REPLAY = "replay"
_PACKAGES = ("atb-py", "torch", "triton", "triton-ascend", "torch-npu")


def check(
    device: Device = "cpu",
    only: Annotated[str, typer.Option(help="Run only the groups whose names hold this.")] = "",
    full: Annotated[bool, typer.Option(help="Run each case in every dtype and layout, not in one.")] = False,
) -> None:
    """Hold every operation to its float64 reference on a device. Paste the table into a bug report."""
    from atb_py.check.case import groups
    from atb_py.check.run import run_group, run_replay

    found = find_device(device)
    runs = {group.name: run_group(group, found, turn=None if full else 0) for group in groups()}
    runs[_REPLAY] = run_replay(found)
    names = [name for name in runs if only.lower() in name]
    expect(names, "--only", f"a part of one of {', '.join(runs)}", repr(only))

    table, problems = Table("group", "cases", "worst error / tolerance", "result", box=box.MARKDOWN), []
    with Console(stderr=True).status("") as status:
        for name in names:
            status.update(f"Checking {name}")
            outcomes = list(runs[name])
            failed = [f"{name}: {outcome.case}: {outcome.problem}" for outcome in outcomes if outcome.problem]
            worst = max((outcome.error for outcome in outcomes), default=0)
            table.add_row(name, str(len(outcomes)), f"{worst:.2f}", f"{len(failed)} FAILED" if failed else "ok")
            problems += failed
    print(_machine(found))
    Console().print(table)
    print(printable("\n".join(problems)) or "All passed.")
    raise typer.Exit(bool(problems))


def _machine(device: torch.device) -> str:
    parts = [backend_for(device).description, backend_for(device).hardware()]
    parts.append(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            parts.append(f"{package} {version(package)}")
    return ", ".join(parts)
