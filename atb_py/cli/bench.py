"""`atb bench`. The benchmarks load only when one is run."""

import re
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated

import torch
import typer

from atb_py.cli.loading import Model, Precision
from atb_py.errors import expect
from atb_py.kernels.devices import find_device

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise typer.BadParameter(str(error)) from None


Only = Annotated[str, typer.Option(callback=_pattern, help="Run only the rows that this regular expression finds.")]
Against = Annotated[str, typer.Option(callback=_pattern, help="Try only the peers' settings that this pattern finds.")]
Rounds = Annotated[int, typer.Option(min=1, help="Turns that each contender gets.")]
Device = Annotated[str, typer.Option(help="cpu or cuda.")]
Peers = Annotated[Path, typer.Option(help="Where `make bench` has put the peers.")]
Settings = Annotated[Path | None, typer.Option(help="Use the best settings of this earlier run's JSON.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")]

app = typer.Typer(help="Measure speed against peers and against the hardware's floor.", no_args_is_help=True)


def _device(name: str) -> torch.device:
    expect(name.partition(":")[0] in ("cpu", "cuda"), "--device", "cpu or cuda", repr(name))
    device = find_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # graphs and events belong to the current one
    return device


@app.command()
def ops(
    device: Device = "cpu",
    only: Only = "",
    rounds: Rounds = 9,
    compile: Annotated[bool, typer.Option(help="Include torch.compile, which needs a C++ compiler.")] = True,
    as_json: Json = False,
) -> None:
    """Single operators, against torch eager and torch.compile."""
    from atb_py.bench import cuda_operators, operators
    from atb_py.bench.report import report

    found = _device(device)
    measure = operators.measure if found.type == "cpu" else partial(cuda_operators.measure, found)
    report(operators.operator_rows(only, partial(measure, rounds=rounds, compiled=compile)), found, as_json=as_json)


@app.command()
def model(
    model: Model = _MODEL,
    device: Device = "cpu",
    precision: Precision = "fast",
    layers: Annotated[int, typer.Option(min=1, help="On cuda, the depth of the Llama-8B-shaped random model.")] = 32,
    peers: Peers = Path(".peers"),
    only: Only = "",
    against: Against = "",
    settings: Settings = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="Turns that each gets: 5, or 3 of long ones.")] = None,
    as_json: Json = False,
) -> None:
    """Decode and prefill, against llama.cpp, OpenVINO and ONNX Runtime where they are installed."""
    from atb_py.bench.cuda_decode import LLAMA_8B, decode_rows
    from atb_py.bench.model import model_rows
    from atb_py.bench.report import report
    from atb_py.bench.selection import wanted_settings

    if (found := _device(device)).type == "cpu":
        rows = model_rows(model, precision, peers, only, rounds, wanted_settings(against, settings))
    else:
        expect(model == _MODEL, "model", "none on cuda, where the weights are random", model)
        expect(precision == "fast", "--precision", "none on cuda", repr(precision))
        rows = decode_rows(found, {**LLAMA_8B, "num_hidden_layers": layers}, only, rounds or 5)
    report(rows, found, as_json=as_json)


@app.command()
def encoders(
    peers: Peers = Path(".peers"),
    only: Only = "",
    against: Against = "",
    settings: Settings = None,
    rounds: Rounds = 7,
    as_json: Json = False,
) -> None:
    """BERT models against ONNX Runtime and OpenVINO, and a Flux block and a first call against torch."""
    from atb_py.bench.encoders.against_torch import torch_rows
    from atb_py.bench.encoders.bert import bert_rows
    from atb_py.bench.report import report
    from atb_py.bench.selection import wanted_settings

    rows = chain(bert_rows(peers, only, rounds, wanted_settings(against, settings)), torch_rows(only, rounds))
    report(rows, torch.device("cpu"), as_json=as_json)


@app.command()
def host(model: Model = _MODEL, only: Only = "", rounds: Rounds = 5, as_json: Json = False) -> None:
    """The costs around the kernels: a call, a new plan, sampling, starting up and memory."""
    from atb_py.bench.host import host_rows
    from atb_py.bench.report import report

    report(host_rows(model, only, rounds), torch.device("cpu"), as_json=as_json)
