"""A call bound to its tensors, which an accelerator then replays as one device graph."""

from collections.abc import Callable
from functools import partial

import torch

from atb_py.graphs.ir.signature import Tensors

_Run = Callable[[Tensors, Tensors | None], list[torch.Tensor]]  # from the inputs and `out`
_Repeat = Callable[[], object]


class Replay:
    """Each call reads the bound tensors as they now are, and overwrites the outputs that the last one gave."""

    def __init__(self, run: _Run, inputs: Tensors, capture: Callable[[_Repeat], _Repeat]) -> None:
        self._run = partial(run, [None if tensor is None else tensor.detach() for tensor in inputs])
        self._capture = capture
        self._outputs: list[torch.Tensor] = []
        self._again: _Repeat | None = None

    def __call__(self) -> list[torch.Tensor]:
        if self._again:
            self._again()
            return list(self._outputs)
        # The first run compiles the kernels. Capturing runs nothing, so a write in place still happens once.
        with torch.inference_mode(False), torch.no_grad():
            self._outputs = self._run(None)
        self._again = self._capture(partial(self._run, self._outputs))
        return list(self._outputs)
