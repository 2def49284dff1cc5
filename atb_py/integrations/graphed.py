"""A module's forward, run as one graph wherever that gives what the stock forward would."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch

from atb_py.errors import AtbError, expect
from atb_py.graphs.passes import Options
from atb_py.graphs.running.stamps import ModuleStamp
from atb_py.graphs.torch_graph import TorchGraph
from atb_py.graphs.tracing import nesting

_CAPTURING = "transformers.utils.output_capturing"
_MAX_REFUSALS = 256


def is_intercepted(module: torch.nn.Module) -> bool:
    """By anyone but ourselves and transformers, whose hooks only gather hidden states and attentions."""
    if module._forward_pre_hooks or not isinstance(vars(module).get("forward"), GraphedForward | None):
        return True
    hooks = module._forward_hooks
    return bool(hooks) and any(getattr(hook, "__module__", "") != _CAPTURING for hook in hooks.values())


def graph_forward(module: torch.nn.Module, forward: "GraphedForward") -> None:
    own = vars(module).get("forward")
    expect(isinstance(own, GraphedForward | None), "accelerate: model", "its class's forward", "one that was replaced")
    module.forward = forward


def restore_forwards(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("forward"), GraphedForward):
            del module.forward


class GraphedForward:
    """Stands in for a module's `forward`. `warned` has the reasons that its model has given for the stock one."""

    def __init__(self, module: torch.nn.Module, warned: set[str]) -> None:
        self._module, self._warned = module, warned
        self._graph = TorchGraph(self._traced, Options(), module)
        # Why calls of some kinds could not be traced, for as long as the module stays as it was.
        self._refusals: dict[Hashable, str] = {}
        self._stamp: ModuleStamp | None = None

    def __reduce__(self) -> Any:
        """A copy of the model packs its own weights."""
        return type(self), (self._module, self._warned)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The stock forward, whose signature libraries read."""
        return type(self._module).forward.__get__(self._module)  # type: ignore[no-any-return]

    def _stock(self, *args: Any, **kwargs: Any) -> Any:
        """What the graph stands for."""
        return self.__wrapped__(*args, **kwargs)

    def _traced(self, *args: Any, **kwargs: Any) -> Any:
        _, *inner = self._module.modules()
        hooked = any(map(is_intercepted, inner))
        expect(not hooked, "its layers", "no hooks, which a graph would call only once", "some")
        return self._stock(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._stock(*args, **kwargs)
        tensors: list[Any] = []
        structure = nesting.flatten((args, kwargs), tensors)
        if not (reason := self._objection(structure, tensors)):
            try:
                return self._graph(*args, **kwargs)
            except AtbError as error:
                reason = f"this call ({error})"
            result = self._stock(*args, **kwargs)  # if this fails too, the call was wrong and not its kind
            if len(self._refusals) < _MAX_REFUSALS:
                self._refusals[_kind(structure, tensors)], self._stamp = reason, ModuleStamp(self._module)
        else:
            result = self._stock(*args, **kwargs)
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"atb-py does not serve {reason}; the stock forward runs instead", stacklevel=2)
        return result

    def _objection(self, structure: nesting.Structure, tensors: list[Any]) -> str | None:
        if torch.is_grad_enabled() and any(x.requires_grad for x in (*tensors, *self._module.parameters())):
            return "gradients (call the model under torch.no_grad())"
        if kinds := nesting.objects_in(structure):
            return f"a {kinds[0].__name__} as an argument"
        if self._stamp and not self._stamp.holds():
            self._stamp, self._refusals = None, {}
        return self._refusals.get(_kind(structure, tensors)) if self._refusals else None


def _kind(structure: nesting.Structure, tensors: list[Any]) -> Hashable:
    return structure, *((x.dtype, x.ndim) for x in tensors)
