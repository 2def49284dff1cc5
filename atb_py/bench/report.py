"""A benchmark's rows, as a table or as JSON."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Literal

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from atb_py.bench.timing import Figure
from atb_py.kernels.devices import backend_for


@dataclass(frozen=True)
class Row:
    """Figures are costs, so less is better: seconds for a call or a token, or bytes."""

    name: str
    ours: Figure
    peer: str = ""  # and its best setting
    theirs: Figure | None = None
    floor: str = ""  # what bounds the work
    least: Figure | None = None  # what the work would cost at that bound
    with_out: Figure | None = None
    unit: Literal["call", "token", "bytes"] = "call"

    @property
    def ratio(self) -> float | None:
        return self.theirs.median / self.ours.median if self.theirs else None

    @property
    def share_of_floor(self) -> float | None:
        return self.least.median / self.ours.median if self.least else None

    def show(self, figure: Figure | None) -> str:
        if figure is None:
            return ""
        value = figure.median
        if self.unit == "call":
            text = (
                f"{value * 1e6:.1f} us" if value < 1e-3 else f"{value * 1e3:.2f} ms" if value < 1 else f"{value:.2f} s"
            )
        else:
            text = f"{1 / value:.1f} tok/s" if self.unit == "token" else f"{value / 1e6:.0f} MB"
        return f"{text} ±{figure.spread / 2:.0%}"


def machine(device: torch.device) -> str:
    backend = backend_for(device)
    return f"{backend.description}; {backend.hardware()}, {torch.get_num_threads()} threads; torch {torch.__version__}"


def report(rows: Iterable[Row], device: torch.device, *, as_json: bool) -> None:
    with Console(stderr=True).status("Measuring", refresh_per_second=0.5):
        rows = list(rows)
    if as_json:
        records = [{**asdict(row), "ratio": row.ratio, "share_of_floor": row.share_of_floor} for row in rows]
        print(json.dumps({"machine": machine(device), "rows": records}, indent=1))
        return
    headers = ("", "atb-py", "with out=", "peer", "peer's best", "ratio", "share of floor")
    lines = [_cells(row) for row in rows]
    used = [i for i in range(len(headers)) if any(line[i] for line in lines)]
    table = Table(*(headers[i] for i in used), caption=Text(f"{machine(device)}. Medians, ± half the quartile range."))
    for line in lines:
        table.add_row(*(Text(line[i]) for i in used))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


def _cells(row: Row) -> tuple[str, ...]:
    ratio = f"{row.ratio:.2f}x" if row.ratio else ""
    floor = f"{row.share_of_floor:.0%} of {row.floor}" if row.share_of_floor else ""
    return row.name, row.show(row.ours), row.show(row.with_out), row.peer, row.show(row.theirs), ratio, floor
