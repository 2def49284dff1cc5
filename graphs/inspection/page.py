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
from atb_py.graphs.planning.symbolic import is_dense
from atb_py.graphs.running.plan import Plan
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


def render(plan: Plan, inputs: Sequence[Any]) -> str:
    program, schedule = plan._program, plan._schedule
    names = program.function.input_names
    # Fusion works in place, so the graph as it was written has to be traced again.
    written = program.function.trace(plan._specs, program.backend.device)[0].graph
    before, after = (draw(graph, names, plan._values) for graph in (written, program.graph))
    given = [item for item in inputs if item is not None]
    timing = measure(plan, given) if all(isinstance(x, torch.Tensor) and not x.is_meta for x in given) else None
    runs = [(run, list(_rows(plan, run, timing))) for run in fold([step.task for step in schedule.steps])]

    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters["duration"] = _duration
    return jinja.from_string(files(__package__).joinpath("page.html").read_text("utf-8")).render(
        headline=text.headline(plan),
        memory=text.memory_line(plan),
        drawings={"As written": before, "As planned": after},
        notes={"Fused": text.note_lines(program.report.fused), "Not fused": text.note_lines(program.report.declined)},
        runs=runs,
        timing=timing,
        longest=max((max(row.seconds, row.floor) * run.times for run, rows in runs for row in rows), default=0) or 1,
        schedule=schedule,
        lifetimes=list(_lifetimes(plan)),
    )


def _rows(plan: Plan, run: Run, timing: Timing | None) -> Iterator[_Row]:
    for i in run.shown:
        step, repeats = plan._schedule.steps[i], slice(i, run.end, run.period)
        task = plan._schedule.tasks[step.task]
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


def _lifetimes(plan: Plan) -> Iterator[_Lifetime]:
    arena, symbols = plan._program.arena, plan._values
    offsets = arena.offsets(symbols)
    for buffer, slot in arena.slot_of.items():
        yield _Lifetime(buffer.first_step or 0, buffer.last_step, offsets[slot], evaluate(buffer.nbytes, symbols))


def _duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"
