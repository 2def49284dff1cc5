"""The bounded cache of a function's plans, and of the programs that they are made from."""

import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from atb_py.errors import naming
from atb_py.graphs.ir.signature import Specs, common_device, describe, is_flagged, recognizer, resolved, spec_of
from atb_py.graphs.planning.compiler import compile_program
from atb_py.graphs.planning.function import Function
from atb_py.graphs.planning.program import Program
from atb_py.graphs.planning.symbolic import flatten, is_dense
from atb_py.graphs.running.plan import Plan
from atb_py.graphs.tracing.traced import tracer_of

_T = TypeVar("_T")
_Entry = tuple[Plan, Callable[..., bool]]

_MAX_PROGRAMS = 32  # for one device, dtypes and ranks

# Planning changes shared constants, so one thread plans at a time. Running takes no lock.
_planning = threading.RLock()
os.register_at_fork(
    before=_planning.acquire,
    after_in_parent=_planning.release,
    after_in_child=_planning._at_fork_reinit,  # type: ignore[attr-defined]
)


class PlanCache:
    """`static` is whatever, besides the tensors, decides what a call computes."""

    def __init__(self, make_function: Callable[[Any], Function], capacity: int) -> None:
        self._make_function, self._capacity = make_function, capacity
        self._plans: dict[Hashable, _Entry] = {}
        self._latest: dict[Hashable, _Entry] = {}  # for each static part: most calls are like the one before
        self._programs: dict[Hashable, list[Program]] = {}  # the newest first

    def lookup(self, static: Hashable, tensors: Sequence[Any]) -> Plan | None:
        key = (static, torch.get_num_threads())
        try:
            latest = self._latest.get(key)
            if latest and latest[1](*tensors):
                return latest[0]
            found = None if tracer_of(tensors) else self._plans.get((key, *describe(tensors)))
        except (AttributeError, RuntimeError, TypeError):  # not plain tensors: `add` says which and why
            return None
        if found and latest:
            self._latest[key] = found
        return found[0] if found else None

    def get(self, static: Hashable, tensors: Sequence[Any]) -> Plan:
        return self.lookup(static, tensors) or self.add(static, tensors)

    def add(self, static: Hashable, tensors: Sequence[Any]) -> Plan:
        function = self._make_function(static)
        with naming(function.name):
            device = common_device(function.input_names, tensors)
        specs = [None if tensor is None else spec_of(tensor) for tensor in map(resolved, tensors)]
        flagged = any(map(is_flagged, tensors))
        # Weakly, or the cache and its plans would keep each other, and the weights, until the next collection.
        find = partial(PlanCache.get, weakref.proxy(self), static)
        with _planning:
            plan = Plan(*self._program(static, function, specs, device), specs, find, flagged=flagged)
            key, entry = (static, torch.get_num_threads()), (plan, recognizer(tensors))
            self._keep(self._plans, (key, *describe(tensors)), entry)
            self._keep(self._latest, key, entry)
        return plan

    def plan(self, static: Hashable, function: Function, specs: Specs, device: torch.device) -> Plan:
        """A new plan, for the caller to keep. Its program is kept here."""
        with _planning:
            return Plan(*self._program(static, function, specs, device), specs, partial(self.get, static))

    def _program(
        self, static: Hashable, function: Function, specs: Specs, device: torch.device
    ) -> tuple[Program, list[int]]:
        """One that serves the specs, and the values of its symbols."""
        key = (static, device, *(spec and (spec.dtype, spec.rank, is_dense(spec)) for spec in specs))
        programs, numbers = self._programs.get(key, []), flatten(specs)
        for program in programs:
            if (values := program.inputs.values_for(numbers)) is not None:
                return program, values
        program = compile_program(function, specs, device, programs[0].history if programs else None)
        self._keep(self._programs, key, [program, *programs[: _MAX_PROGRAMS - 1]])
        return program, program.inputs.symbols.values

    def _keep(self, cache: dict[Hashable, _T], key: Hashable, value: _T) -> None:
        """Drops the oldest rather than the least used, which would cost every call some bookkeeping."""
        cache[key] = value
        if len(cache) > self._capacity:
            del cache[next(iter(cache))]
