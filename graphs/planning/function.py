"""What a program is compiled from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from atb_py.graphs import passes
from atb_py.graphs.ir.constants import Snapshots
from atb_py.graphs.ir.signature import Specs
from atb_py.graphs.tracing.dispatch import tracing
from atb_py.graphs.tracing.traced import Traced, value_of
from atb_py.graphs.tracing.tracer import Tracer


@dataclass(frozen=True)
class Function:
    """What can be traced: given stand-ins for the inputs, `body` gives its results and how they are nested."""

    name: str
    input_names: Sequence[str]
    body: Callable[[Sequence[Any]], tuple[Any, Sequence[Any]]]
    snapshots: Snapshots = field(default_factory=Snapshots)
    options: passes.Options = field(default_factory=passes.Options)
    # Names, by input, for the axes known to vary. Others become symbolic once they are seen to.
    varying: dict[str, dict[int, str]] = field(default_factory=dict)

    def trace(self, specs: Specs, device: torch.device) -> tuple[Tracer, Any]:
        tracer = Tracer(device, self.snapshots, self.options.max_nodes)
        inputs = [Traced(tracer, value) if value else None for value in map(tracer.add_input, specs)]
        with tracing(tracer):
            structure, results = self.body(inputs)
        outputs = [value_of(tracer, result) for result in results]
        del results  # a tensor that the function made is the graph's own, unless something else keeps it
        tracer.finish(outputs)
        return tracer, structure
