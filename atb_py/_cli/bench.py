"""`atb bench`. The benchmarks load only when one is run."""

from pathlib import Path
from typing import Annotated

import torch
import typer

from atb_py._cli.loading import Model

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Only = Annotated[str, typer.Option(help="Run only the rows whose names hold this.")]
Rounds = Annotated[int, typer.Option(min=1, help="Turns that each contender gets.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]

app = typer.Typer(help="Measure speed against peers and against the hardware's floor.", no_args_is_help=True)


@app.command()
def ops(
    only: Only = "",
    rounds: Rounds = 9,
    compile: Annotated[bool, typer.Option(help="Include torch.compile, which needs a C++ compiler.")] = True,
    as_json: Json = False,
) -> None:
    """Single operators, against torch eager and torch.compile."""
    from atb_py.bench._operators import operator_rows
    from atb_py.bench._report import report

    report(operator_rows(only, rounds, compiled=compile), torch.device("cpu"), as_json=as_json)


@app.command()
def model(
    model: Model = _MODEL,
    peers: Annotated[Path, typer.Option(help="Where `make bench` has put llama.cpp.")] = Path(".peers"),
    only: Only = "",
    rounds: Rounds = 5,
    as_json: Json = False,
) -> None:
    """Decode and prefill, against llama.cpp and transformers where they are installed."""
    from atb_py.bench._model import model_rows
    from atb_py.bench._report import report

    report(model_rows(model, peers, only, rounds), torch.device("cpu"), as_json=as_json)


@app.command()
def host(model: Model = _MODEL, only: Only = "", rounds: Rounds = 5, as_json: Json = False) -> None:
    """The costs around the kernels: a call, a new plan, sampling, starting up and memory."""
    from atb_py.bench._host import host_rows
    from atb_py.bench._report import report

    report(host_rows(model, only, rounds), torch.device("cpu"), as_json=as_json)
