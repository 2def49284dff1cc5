"""`atb ops`."""

from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table


def ops(markdown: Annotated[bool, typer.Option("--markdown", help="Print the operator reference.")] = False) -> None:
    """List the operations, and how each runs on each device."""
    from atb_py.check import manual, support

    entries = support.catalogue()
    if markdown:
        typer.echo(manual.markdown(entries), nl=False)
        return
    table = Table(Column("operation", no_wrap=True), *support.DEVICES, box=box.SIMPLE_HEAD)
    for entry in entries:
        table.add_row(entry.name, *map(entry.ways, support.DEVICES))
    Console().print(table)
    for way, meaning in support.WAYS.items():
        typer.echo(f"{way}: {meaning}")
    typer.echo(support.CAVEAT)
