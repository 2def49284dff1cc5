"""The `atb` command, one module a subcommand."""

import gc
import sys

import typer

from atb_py.cli import bench, check, explain, generate, new_op, ops, serve
from atb_py.errors import AtbError, printable

app = typer.Typer(
    help="Fused inference graphs from ATB-style operations.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(generate.generate)
app.command()(explain.explain)
app.command()(ops.ops)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(serve.serve)
app.command()(check.check)
app.command()(new_op.new_op)
app.add_typer(bench.app, name="bench")


def main() -> None:
    gc.freeze()  # or collections during loading would walk all of torch's objects, again and again
    try:
        app()
    except (AtbError, OSError) as error:
        sys.exit(f"atb: {printable(str(error))}")
