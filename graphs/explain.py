"""A plan, told in text."""

from collections.abc import Iterable

from atb_py.graphs.runner import Runner
from atb_py.tiling._errors import printable
from atb_py.tiling._struct import Tiling


def explain(runner: Runner) -> str:
    compiled, schedule = runner.compiled, runner.schedule
    report, launcher = compiled.report, compiled.program.launcher
    lines = [
        f"{compiled.function.name} on {launcher.description}: "
        f"{report.nodes} nodes, {len(schedule.steps)} launches, {len(schedule.tasks)} distinct"
    ]
    lines += _section("fused", (f"{note.rule}: {', '.join(note.nodes)}" for note in report.fused))
    lines += _section("not fused", (f"{note.rule}: {', '.join(note.nodes)}: {note.reason}" for note in report.declined))
    launches = []
    for i, step in enumerate(schedule.steps):
        task = schedule.tasks[step.task]
        blocks = f"{task.blocks} blocks" if isinstance(task, Tiling) else "in Python"
        launches.append(f"{i:3}  {task.kernel:18} {blocks:>11}  {step.label}")
    lines += _section("launches", launches)
    constants = sum(constant.nbytes for constant in schedule.constants)
    lines.append(
        f"arena: {schedule.arena_size:,} bytes for {len(compiled.program.arena.slot_of)} values; "
        f"workspace in all: {runner.workspace_size:,} bytes; constants: {constants:,} bytes"
    )
    return printable("\n".join(lines))


def _section(title: str, entries: Iterable[str]) -> list[str]:
    lines = [f"  {entry}" for entry in dict.fromkeys(entries)]
    return [f"{title}:", *lines] if lines else []
