"""Runs a schedule one launch at a time, so that each can be named or timed. Ordinary calls never come here."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.profiler import record_function

from atb_py.kernels.backend import Backend
from atb_py.kernels.schedule import Schedule


class Stepwise:
    """An Executable made of one for each launch, which share a workspace."""

    def __init__(self, schedule: Schedule, backend: Backend) -> None:
        self._schedule, self._backend = schedule, backend
        self.checks = backend.prepare(replace(schedule, steps=[]))
        self.launches = [
            backend.prepare(
                replace(schedule, tasks=[schedule.tasks[s.task]], steps=[s._replace(task=0)], first_checks=[])
            )
            for s in schedule.steps
        ]
        self.workspace_size = max(part.workspace_size for part in (self.checks, *self.launches))

    def new_workspace(self) -> torch.Tensor:
        return self._backend.empty((self.workspace_size,), torch.uint8)

    def run(self, tensors: Sequence[torch.Tensor], workspace: torch.Tensor | None) -> None:
        """Shows torch.profiler each launch by its kernel, within a range for its node."""
        workspace = self.new_workspace() if workspace is None else workspace
        self.checks.run(tensors, workspace)
        for step, launch in zip(self._schedule.steps, self.launches, strict=True):
            with record_function(step.label), record_function(f"atb::{self._schedule.tasks[step.task].kernel}"):
                launch.run(tensors, workspace)
