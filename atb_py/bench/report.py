"""A benchmark's rows, as a table or as JSON."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from atb_py.bench.timing import Figure, paired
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
    peers: Mapping[str, Figure] = field(default_factory=dict)  # each engine's best, where there are several engines
    left_out: tuple[str, ...] = ()  # why some settings were not timed
    errors: Mapping[str, float] = field(default_factory=dict)  # each contender's, as a share of the result's norm

    @property
    def ratio(self) -> float | None:
        return paired(self.theirs, self.ours).median if self.theirs else None

    @property
    def share_of_floor(self) -> float | None:
        return paired(self.least, self.ours).median if self.least else None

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
    done, progress = list[Row](), Console(stderr=True)
    with progress.status("Measuring", refresh_per_second=0.5):
        for row in rows:
            done.append(row)
            if as_json:  # which goes to a file, minutes later
                progress.print(Text("  ".join(filter(None, _cells(row)))), soft_wrap=True)
    for reason in dict.fromkeys(reason for row in done for reason in row.left_out):
        progress.print(Text(f"Left out: {reason}"))
    if as_json:
        print(json.dumps({"machine": machine(device), "rows": list(map(_record, done))}, indent=1))
    else:
        console = Console()
        (console if console.is_terminal else Console(width=200)).print(_table(done, device))


def _record(row: Row) -> dict[str, Any]:
    def ratio(theirs: Figure | None) -> dict[str, float | None]:
        figure = theirs and paired(theirs, row.ours)
        return {"ratio": figure.median if figure else None, "ratio_spread": figure.spread if figure else None}

    peers = {name: asdict(figure) | ratio(figure) for name, figure in row.peers.items()}
    return asdict(row) | ratio(row.theirs) | {"share_of_floor": row.share_of_floor, "peers": peers}


def _table(rows: list[Row], device: torch.device) -> Table:
    headers = ("", "atb-py", "with out=", "peer", "peer's best", "ratio", "share of floor")
    lines = [line for row in rows for line in _lines(row)]
    used = [i for i in range(len(headers)) if any(line[i] for line, _ in lines)]
    caption = f"{machine(device)}. Medians, ± half the quartile range. Ratios are taken within each round."
    table = Table(*(headers[i] for i in used), caption=Text(caption))
    for line, style in lines:
        table.add_row(*(Text(line[i]) for i in used), style=style)
    return table


def _lines(row: Row) -> Iterator[tuple[tuple[str, ...], str]]:
    """With their styles: the fastest peer's, and under it the other engines'."""
    yield _cells(row), ""
    for name, theirs in row.peers.items():
        if name != row.peer:
            yield ("", "", "", name, row.show(theirs), _ratio(row, theirs), ""), "dim"


def _cells(row: Row) -> tuple[str, ...]:
    floor = f"{row.share_of_floor:.0%} of {row.floor}" if row.share_of_floor else ""
    peer = (row.peer, row.show(row.theirs), _ratio(row, row.theirs))
    return row.name, row.show(row.ours), row.show(row.with_out), *peer, floor


def _ratio(row: Row, theirs: Figure | None) -> str:
    figure = theirs and paired(theirs, row.ours)
    return f"{figure.median:.2f}x ±{figure.spread / 2:.0%}" if figure else ""
