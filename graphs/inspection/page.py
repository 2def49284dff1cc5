"""A plan as one HTML page, with no scripts and nothing to fetch."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from importlib.resources import files
from statistics import fmean
from typing import Any, NamedTuple

import torch
from jinja2 import Environment, StrictUndefined

from atb_py.graphs.inspection import text
from atb_py.graphs.inspection.drawing import draw
from atb_py.graphs.inspection.folding import Run, fold
from atb_py.graphs.inspection.timing import Timing, measure
from atb_py.graphs.ir.sizes import evaluate
from atb_py.graphs.planning.compiler import Specs, is_dense
from atb_py.graphs.running.runner import Runner
from atb_py.tiling.base.spec import TensorSpec
from atb_py.tiling.base.struct import Tiling


class _Row(NamedTuple):
    number: int
    kernel: str
    node: str
    split: str
    tiling: dict[str, str]
    seconds: float  # this and the floor are means over the launch's repeats
    floor: float


class _Lifetime(NamedTuple):
    first: int
    last: int
    offset: int
    nbytes: int


def render(runner: Runner, specs: Specs, inputs: Sequence[Any]) -> str:
    compiled, schedule = runner.compiled, runner.schedule
    names = compiled.function.input_names
    # Fusion works in place, so the graph as it was written has to be traced again.
    written = compiled.function.trace(specs, compiled.program.backend.device)[0].graph
    before, after = (draw(graph, names, runner.symbol_values) for graph in (written, compiled.graph))
    given = [item for item in inputs if item is not None]
    timing = measure(runner, given) if all(isinstance(x, torch.Tensor) and not x.is_meta for x in given) else None
    runs = [(run, list(_rows(runner, run, timing))) for run in fold([step.task for step in schedule.steps])]

    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters["duration"] = _duration
    return jinja.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        headline=text.headline(runner),
        memory=text.memory_line(runner),
        drawings={"As written": before, "As planned": after},
        notes={"Fused": text.note_lines(compiled.report.fused), "Not fused": text.note_lines(compiled.report.declined)},
        runs=runs,
        timing=timing,
        longest=max((max(row.seconds, row.floor) * run.times for run, rows in runs for row in rows), default=0) or 1,
        schedule=schedule,
        lifetimes=list(_lifetimes(runner)),
    )


def _rows(runner: Runner, run: Run, timing: Timing | None) -> Iterator[_Row]:
    for i in run.shown:
        step, repeats = runner.schedule.steps[i], slice(i, run.end, run.period)
        task = runner.schedule.tasks[step.task]
        tiling = {f.name: _decoded(getattr(task, f.name)) for f in fields(task)} if isinstance(task, Tiling) else {}
        seconds, floor = (fmean(timing.launches[repeats]), fmean(timing.floors[repeats])) if timing else (0, 0)
        yield _Row(i, task.kernel, step.label, text.split_of(task), tiling, seconds, floor)


def _decoded(value: Any) -> str:
    if isinstance(value, TensorSpec):
        return str(value) if is_dense(value) else f"{value} strides {list(value.strides)}"
    if isinstance(value, tuple):
        return "\n".join(map(_decoded, value))
    if is_dataclass(value):
        return " ".join(f"{field.name}={_decoded(getattr(value, field.name))}" for field in fields(value))
    return value.name.lower() if isinstance(value, Enum) else str(value)


def _lifetimes(runner: Runner) -> Iterator[_Lifetime]:
    arena, symbols = runner.compiled.program.arena, runner.symbol_values
    offsets = arena.offsets(symbols)
    for buffer, slot in arena.slot_of.items():
        yield _Lifetime(buffer.first_step or 0, buffer.last_step, offsets[slot], evaluate(buffer.nbytes, symbols))


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"
