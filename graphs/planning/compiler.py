"""Compiles a function with symbols for the sizes that vary, or with plain ints if it cannot take symbols."""

from collections.abc import Hashable, Sequence
from traceback import walk_tb

import torch

from atb_py.errors import AtbError, naming
from atb_py.graphs.ir.signature import Specs
from atb_py.graphs.planning.function import Function
from atb_py.graphs.planning.program import Program
from atb_py.graphs.planning.symbolic import History, SymbolicSpecs
from atb_py.graphs.tracing import table
from atb_py.graphs.tracing.tracer import Tracer
from atb_py.kernels.devices import backend_for


class _SymbolsRefused(Exception):
    """The function, or an op that it calls, will not go on with these symbolic sizes."""


def compile_program(function: Function, specs: Specs, device: torch.device, earlier: History | None) -> Program:
    """`earlier` is the history of the function's last program for this device, these dtypes and these ranks."""
    history = (earlier or History.declared(function, specs)).after(specs)
    groups, reason = history.groups(), ""
    if any(group is not None for group in groups):
        try:
            return _compile_with_symbols(function, specs, device, history)
        except _SymbolsRefused as refusal:
            reason = str(refusal)
    # Plain ints suit any function, and give a bad call's error its real sizes.
    program = _compile(function, specs, device, history, [None] * len(groups))
    program.fixed_because = reason
    return program


def _compile_with_symbols(function: Function, specs: Specs, device: torch.device, history: History) -> Program:
    """Ops, passes and the lowering must all take symbols. They may refuse a call, but any other failure is a bug.

    The function's own code may fail in any way, as at `assert isinstance(n, int)` or at `n.bit_length()`.
    """
    try:
        return _compile(function, specs, device, history, history.groups())
    except Exception as error:
        if isinstance(error, AtbError) or _is_the_functions_own(error):
            raise _SymbolsRefused(f"{type(error).__name__}: {error}".splitlines()[0]) from error
        raise


def _is_the_functions_own(error: Exception) -> bool:
    """Whether it came while the function ran, and neither from an op nor from a row of the table."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    running = {frame.f_code for frame in frames}
    in_tracer = Tracer.emit.__code__ in running or Tracer.finish.__code__ in running
    in_table = frames[-1].f_globals.get("__name__", "").startswith(table.__name__)
    return Function.trace.__code__ in running and not in_tracer and not in_table


def _compile(
    function: Function, specs: Specs, device: torch.device, history: History, groups: Sequence[Hashable]
) -> Program:
    with naming(function.name):
        backend = backend_for(device)
    inputs = SymbolicSpecs(specs, groups)
    tracer, structure = function.trace(inputs.specs, device)
    with torch.inference_mode(False), torch.no_grad():
        return Program(function, inputs, history, tracer, structure, backend)
