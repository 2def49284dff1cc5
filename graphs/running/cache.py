"""The bounded plan cache: from a call's tensors to what runs them."""

import gc
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch

from atb_py.errors import naming
from atb_py.graphs.ir.signature import common_device, describe, spec_of
from atb_py.graphs.planning.compiler import Family, Function, Specs, is_dense
from atb_py.graphs.running.runner import Runner, resolved

_T = TypeVar("_T")

# Planning changes shared constants, so one thread plans at a time. Running takes no lock.
_planning = threading.RLock()
os.register_at_fork(
    before=_planning.acquire,
    after_in_parent=_planning.release,
    after_in_child=_planning._at_fork_reinit,  # type: ignore[attr-defined]
)


@contextmanager
def _without_collections() -> Iterator[None]:
    """Planning makes many objects and little garbage, so the collector would only walk them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Entry(NamedTuple):
    run: Callable[..., list[torch.Tensor]]
    runner: Runner


class PlanCache:
    """`static` is whatever, besides the tensors, decides what a call computes."""

    def __init__(self, make_function: Callable[[Any], Function], capacity: int) -> None:
        self._make_function, self._capacity = make_function, capacity
        self._entries: dict[Hashable, Entry] = {}
        self._families: dict[Hashable, Family] = {}

    def lookup(self, static: Hashable, tensors: Sequence[Any]) -> Entry | None:
        try:
            return self._entries.get((static, torch.get_num_threads(), *describe(tensors)))
        except (AttributeError, RuntimeError, TypeError):  # not plain tensors: `plan` says which and why
            return None

    def plan(self, static: Hashable, tensors: Sequence[Any]) -> Entry:
        function = self._make_function(static)
        with naming(function.name):
            device = common_device(function.input_names, tensors)
        specs = [None if tensor is None else spec_of(tensor) for tensor in map(resolved, tensors)]
        flagged = any(t is not None and (t.requires_grad or t.is_conj() or t.is_neg()) for t in tensors)
        with _planning:
            runner = self.runner(static, specs, device, function)
            entry = Entry(runner.with_torch_flags if flagged else runner.__call__, runner)
            return self._keep(self._entries, (static, torch.get_num_threads(), *describe(tensors)), entry)

    def runner(self, static: Hashable, specs: Specs, device: torch.device, function: Function) -> Runner:
        key = (static, device, *(spec and (spec.dtype, spec.rank, is_dense(spec)) for spec in specs))
        with _planning, _without_collections():
            family = self._families.get(key) or Family(function, specs, device)
            compiled, values = family.find(specs)
            self._keep(self._families, key, family)
            return Runner(compiled, values, specs)

    def _keep(self, cache: dict[Hashable, _T], key: Hashable, value: _T) -> _T:
        """Drops the oldest rather than the least used, which would cost every call some bookkeeping."""
        cache[key] = value
        if len(cache) > self._capacity:
            del cache[next(iter(cache))]
        return value
