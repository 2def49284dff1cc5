"""A plan, told in text."""

from collections.abc import Iterable, Iterator

from atb_py.errors import printable
from atb_py.graphs.inspection.folding import fold
from atb_py.graphs.passes.rewriting import Note
from atb_py.graphs.running.plan import Plan
from atb_py.kernels.schedule import HostTask, Schedule
from atb_py.tiling.base.struct import Tiling

_MAX_LISTED = 8  # notes of one rule; of more, the first stands for the rest


def describe_plan(plan: Plan) -> str:
    report = plan._program.report
    lines = [headline(plan)]
    if plan._program.fixed_because:
        lines.append(f"compiled for these sizes alone, as symbolic ones gave {plan._program.fixed_because}")
    lines += _section("fused", note_lines(report.fused))
    lines += _section("not fused", note_lines(report.declined))
    lines += _section("torch steps", plan._program.torch_steps)
    lines += _section("launches", _launch_lines(plan._schedule))
    return printable("\n".join([*lines, memory_line(plan)]))


def headline(plan: Plan) -> str:
    program, schedule = plan._program, plan._schedule
    return (
        f"{program.function.name} on {program.backend.description}: "
        f"{program.report.nodes} nodes, {len(schedule.steps)} launches, {len(schedule.tasks)} distinct"
    )


def memory_line(plan: Plan) -> str:
    constants = sum(constant.nbytes for constant in plan._schedule.constants)
    return (
        f"arena: {plan._schedule.arena_size:,} bytes for {len(plan._program.arena.slot_of)} values; "
        f"workspace in all: {plan.workspace_size:,} bytes; constants: {constants:,} bytes"
    )


def note_lines(notes: Iterable[Note]) -> list[str]:
    alike: dict[tuple[str, str], list[str]] = {}
    for note in dict.fromkeys(notes):
        line = f"{note.rule}: {', '.join(note.nodes)}" + (note.reason and f": {note.reason}")
        # From layer to layer, a reason differs only in the numbers of its nodes.
        alike.setdefault((note.rule, "".join(c for c in note.reason if not c.isdigit())), []).append(line)
    folded = (x if len(x) <= _MAX_LISTED else [f"{x[0]} (and {len(x) - 1} like it)"] for x in alike.values())
    return [line for lines in folded for line in lines]


def split_of(task: Tiling | HostTask) -> str:
    if isinstance(task, HostTask):
        return "in Python"
    return "1 block" if task.blocks == 1 else f"{task.blocks} blocks"


def _launch_lines(schedule: Schedule) -> Iterator[str]:
    for run in fold([step.task for step in schedule.steps]):
        for i in run.shown:
            task = schedule.tasks[schedule.steps[i].task]
            yield f"{i:3}  {task.kernel:18} {split_of(task):>11}  {schedule.steps[i].label}"
        if run.times > 1:
            yield f"     ... {run.start} to {run.shown[-1]} repeat, {run.times} times in all"


def _section(title: str, entries: Iterable[str]) -> list[str]:
    lines = [f"  {entry}" for entry in entries]
    return [f"{title}:", *lines] if lines else []
