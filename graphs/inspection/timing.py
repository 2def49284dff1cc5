"""Times a plan's launches where they stand, so that each finds the caches as the one before it left them."""

import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import torch

from atb_py.graphs.inspection.floors import Machine, Work, measure_machine, seconds, work_of
from atb_py.graphs.ir.sizes import evaluate_spec
from atb_py.graphs.running.plan import Plan
from atb_py.kernels.schedule import ALIGNMENT, TORCH_DTYPES, Executable, Schedule, Step, tensor_at
from atb_py.tiling.base.struct import Tiling

_MIN_ROUNDS, _MAX_ROUNDS, _SECONDS = 3, 25, 1.0


class Timing(NamedTuple):
    whole: float  # seconds for all launches in one call
    launches: list[float]
    floors: list[float]  # 0 for what runs in Python
    machine: Machine


def measure(plan: Plan, inputs: Sequence[torch.Tensor]) -> Timing:
    schedule, stepwise, backend = plan._schedule, plan._stepwise, plan._program.backend
    tensors, workspace = _call_tensors(plan, inputs), stepwise.new_workspace()
    buffers = [*tensors, workspace[-workspace.data_ptr() % ALIGNMENT :], *schedule.constants]
    stepwise.checks.run(tensors, workspace)
    works = []
    for step, launch in zip(schedule.steps, stepwise.launches, strict=True):
        launch.run(tensors, workspace)
        task = schedule.tasks[step.task]
        works.append(work_of(task, _operands(task, schedule, step, buffers)) if isinstance(task, Tiling) else Work(0))

    # Calling an empty schedule costs what a launch pays for being called alone.
    empty, whole = backend.prepare(replace(schedule, steps=[], first_checks=[])), backend.prepare(schedule)

    def timed(part: Executable) -> float:
        empty.run(tensors, workspace)  # the launch before may have pushed Python's own code out of the caches
        return seconds(backend.device, part.run, tensors, workspace)

    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(rounds) < _MIN_ROUNDS or (len(rounds) < _MAX_ROUNDS and time.perf_counter() < deadline):
        parts = list(map(timed, (*stepwise.launches, empty)))
        rounds.append([*parts, seconds(backend.device, whole.run, tensors, None)])
    *launches, overhead, total = map(median, zip(*rounds, strict=True))

    machine = measure_machine(backend.device, sum(work.nbytes for work in works))
    return Timing(total, [max(t - overhead, 0) for t in launches], list(map(machine.floor, works)), machine)


def _call_tensors(plan: Plan, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """With copies in place of those that the graph writes."""
    program = plan._program
    tensors = [tensor.detach() for tensor in (*inputs, *plan._program.state)]
    for i in program.written:
        tensors[i] = tensors[i].new_empty_strided(tensors[i].shape, tensors[i].stride()).copy_(tensors[i])
    outputs = [evaluate_spec(spec, plan._values) for spec in program.outputs]
    return tensors + [program.backend.empty(spec.shape, TORCH_DTYPES[spec.dtype]) for spec in outputs]


def _operands(
    tiling: Tiling, schedule: Schedule, step: Step, buffers: Sequence[torch.Tensor]
) -> dict[str, torch.Tensor]:
    places = zip(tiling.operands(), (schedule.addresses[operand] for operand in step.operands), strict=True)
    return {name: tensor_at(buffers[place.buffer], place.offset, spec) for (name, spec, _), place in places if spec}
