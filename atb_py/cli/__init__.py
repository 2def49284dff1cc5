"""The `atb` command, one module a subcommand."""

import gc
import sys
from importlib import metadata
from typing import Annotated

import typer

from atb_py.cli import bench, chat, check, explain, generate, new_op, ops, serve
from atb_py.errors import AtbError, printable

app = typer.Typer(
    help="Fused inference graphs from ATB-style operations.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(explain.explain)
app.command()(ops.ops)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(serve.serve)
app.command()(check.check)
app.command()(new_op.new_op)
app.add_typer(bench.app, name="bench")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"atb-py {metadata.version('atb-py')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    gc.freeze()  # or collections during loading would walk all of torch's objects, again and again
    try:
        app()
    except (AtbError, OSError) as error:
        sys.exit(f"atb: {printable(str(error))}")
