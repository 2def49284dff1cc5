"""All that `atb check` runs, in a way that goes on past any failure."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch

from atb_py.check.case import groups
from atb_py.check.models import run_models
from atb_py.check.run import Outcome, run_group, run_replay
from atb_py.kernels.devices import find_device


class Suite:
    def __init__(self, device: str, *, full: bool) -> None:
        self._device, self._full, self._lost = find_device(device), full, False
        runs = {group.name: run_group(group, self._device, turn=None if full else 0) for group in groups()}
        self._runs = {**runs, "replay": run_replay(self._device), "models": run_models(self._device)}
        self.names = list(self._runs)

    def run(self, name: str) -> Iterator[Outcome]:
        """After a stray access a device fails every call of that process, so each later group gets a new one."""
        try:
            yield from self._run_apart(name) if self._lost else self._run_here(name)
        except Exception as failure:  # in making a case, or the death of a process
            self._lost = self._lost or self._is_lost()
            yield Outcome.raised("the rest of the group", failure)

    def _run_here(self, name: str) -> Iterator[Outcome]:
        for outcome in self._runs[name]:
            yield outcome
            if outcome.trace and self._is_lost():
                self._lost = True
                return

    def _run_apart(self, name: str) -> list[Outcome]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_outcomes, str(self._device), name, self._full).result()

    def _is_lost(self) -> bool:
        try:
            _touch(self._device)
        except RuntimeError:
            return True
        return False


def _touch(device: torch.device) -> None:
    torch.ones(1, device=device).cpu()


def _outcomes(device: str, name: str, full: bool) -> list[Outcome]:
    return list(Suite(device, full=full).run(name))
