"""A call bound to its tensors, which an accelerator then replays as one device graph."""

from collections.abc import Callable
from functools import partial

import torch

from atb_py.graphs.running.cache import Entry
from atb_py.graphs.running.runner import Tensors


class Replay:
    """Each call reads the bound tensors as they now are, and overwrites the outputs that the last one gave."""

    def __init__(self, entry: Entry, inputs: Tensors) -> None:
        self._entry, self._inputs = entry, [None if tensor is None else tensor.detach() for tensor in inputs]
        self._outputs: list[torch.Tensor] = []
        self._again: Callable[[], object] | None = None

    def __call__(self) -> list[torch.Tensor]:
        if self._again:
            self._again()
            return list(self._outputs)
        # The first run compiles the kernels. Capturing runs nothing, so a write in place still happens once.
        runner = self._entry.runner
        with torch.inference_mode(False), torch.no_grad():
            self._outputs = self._entry.run(self._inputs)
        backend, run = runner.compiled.program.backend, partial(self._entry.run, self._inputs, self._outputs)
        self._again = backend.capture(runner.schedule, run)
        return list(self._outputs)
