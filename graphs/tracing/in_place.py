"""Torch's writes in place, once their new values are traced."""

import torch

from atb_py.errors import expect
from atb_py.graphs.tracing.traced import Traced, record, value_of
from atb_py.ops.movement.copy import Assign


def assign(target: Traced, result: Traced) -> Traced:
    fits = result.shape == target.shape and torch.can_cast(result.dtype, target.dtype)
    expect(fits, "a write in place", f"a result that fits {target.value.spec}", result.value.spec)
    aliases, value = target.tracer.aliases, value_of(target.tracer, result.to(target.dtype))
    if aliases.is_sole(target.value, target):
        aliases.sources[value] = [target.value]
        target.rebind(value)
    else:
        record(Assign(), target, Traced(target.tracer, value))
        aliases.written.append(target.value)
    return target


def restride(target: Traced, view: Traced) -> Traced:
    """For `unsqueeze_` and its like."""
    root = target.value.root
    expect(root.producer or target.value is not root, "a change of shape in place", "a result of the graph", "an input")
    with torch._C._DisableTorchDispatch():
        target.data = view
    target.rebind(view.value)
    return target
