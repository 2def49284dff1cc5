"""Calls the skeleton with constants for its weights, in two halves: its base model, and what follows that."""

import inspect
import re
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from atb_py.errors import AtbError
from atb_py.graphs.ir.constants import Constant
from atb_py.graphs.tracing.traced import Traced, value_of
from atb_py.graphs.tracing.tracer import current_tracer
from atb_py.models.families.step import Step
from atb_py.models.families.traced.phasors import Phasors
from atb_py.models.families.traced.run import Run, current_run
from atb_py.models.families.traced.skeleton import Skeleton
from atb_py.models.stored import order_name
from atb_py.ops.movement.gather import gather
from atb_py.tiling.base.spec import TensorSpec

OWN_STATE = "it keeps a state in its own modules"


@dataclass
class _Call:
    weights: Mapping[str, Constant]
    hidden: Tensor | None = None  # given, it stands for the base model's result
    output: Any = None  # the base model's


_current_call = ContextVar[_Call]("_current_call")


class _Given:
    """The base model's output, of which the head may read only the hidden states."""

    def __init__(self, hidden: Tensor, others: frozenset[str]) -> None:
        self.last_hidden_state, self._others = hidden, others

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> object:
        return object() if name in self._others else None


class Halves:
    """One for each skeleton, which it takes over."""

    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton, model = skeleton, skeleton.model
        self._lock = threading.RLock()  # a call puts its weights into the modules
        self._outputs = frozenset[str]()
        self._cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._fp32 = re.compile("|".join(model._keep_in_fp32_modules_strict or ["$^"]))
        for name, module in list(model.named_modules())[1:]:
            if isinstance(module, PreTrainedModel):
                module.forward = partial(self._base_forward, module.forward)
            elif type(module) is torch.nn.Linear:
                module.forward = partial(_project, name, module.forward)  # type: ignore[method-assign]

    def body(self, run: Run, weights: Mapping[str, Constant], dtype: torch.dtype, **inputs: Any) -> Tensor:
        batch, lengths = run.step.batch, run.step.rope_lengths
        inputs = {"input_ids": batch.token_ids.unsqueeze(1), "position_ids": batch.positions.unsqueeze(1)} | inputs
        lengths = batch.positions + 1 if lengths is None and self._skeleton.ropes else lengths
        tables = {rope.buffer: rope.frequencies(lengths) for rope in self._skeleton.ropes if lengths is not None}
        token, call = current_run.set(run), _Call(weights)
        try:
            self._call(call, dtype, tables, **inputs, **{self._cache_keyword: run.cache}, use_cache=True)
        finally:
            current_run.reset(token)
        if call.output is None:
            raise AtbError("it has no base model apart from its head")
        self._outputs = frozenset(call.output.keys())
        hidden: Tensor = call.output[0]
        return hidden.flatten(1)

    def head(self, hidden: Tensor, weights: Mapping[str, Constant], dtype: torch.dtype) -> Tensor:
        ids = SimpleNamespace(shape=(hidden.shape[0], 1))  # it may look at no more of the tokens
        logits: Tensor = self._call(_Call(weights, hidden.unsqueeze(1)), dtype, {}, input_ids=ids).logits
        return logits.flatten(1)

    def _call(self, call: _Call, dtype: torch.dtype, tables: Mapping[str, Tensor], **inputs: Any) -> Any:
        model, device = self._skeleton.model, current_tracer.get().device
        token = _current_call.set(call)
        try:
            with self._lock, Phasors():
                tensors = {name: buffer.to(device) for name, buffer in model.named_buffers() if not buffer.is_meta}
                tensors |= {name: self._stand_in(name, call.weights, dtype) for name in self._skeleton.weights}
                given = (tensors := tensors | dict(tables)).copy()
                result = torch.func.functional_call(model, tensors, (), inputs, tie_weights=False)
                if any(tensors[name] is not x for name, x in given.items()) or _holds_traced(model):
                    raise AtbError(OWN_STATE)
                return result
        finally:
            _current_call.reset(token)

    def _stand_in(self, name: str, weights: Mapping[str, Constant], dtype: torch.dtype) -> Tensor:
        """It has the activations' dtype. The planner gives a product the narrower constant itself."""
        meta, tracer = self._skeleton.weights[name], current_tracer.get()
        weight = Traced(tracer, value_of(tracer, weights.get(name) or unread(meta)))
        if not meta.is_floating_point():
            return weight
        wanted = torch.float32 if self._fp32.search(name) else dtype
        return weight if weight.dtype == wanted else weight.to(wanted)

    def _base_forward(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = _current_call.get()
        if call.hidden is not None:
            return _Given(call.hidden, self._outputs)
        call.output = forward(*args, **kwargs)  # of nested ones, the outermost comes last
        return call.output


def _holds_traced(model: torch.nn.Module) -> bool:
    attributes = [value for module in model.modules() for value in vars(module).values()]
    return any(isinstance(leaf, Traced) for leaf in tree_leaves(attributes))


def unread(meta: Tensor) -> Constant:
    """For a weight that reaches no result."""
    return Constant(TensorSpec(meta.shape, meta.dtype), meta.detach)


def _project(name: str, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """With the input in the order of a weight that has sorted columns, and with the step's adapters."""
    order: Any = _current_call.get().weights.get(order_name(f"{name}.weight"))
    y, run = forward(x if order is None else gather(x, order, axis=-1)), current_run.get(None)
    if run is None or x.shape[1:-1].numel() != 1:
        return y
    run.projections[name] = None
    return run.step.lora.add(x.flatten(1), [name], [y.flatten(1)])[0].view(y.shape) if run.step.lora else y


class Layers:
    """The Network of one Decoder. Its body ends with the final norm."""

    def __init__(self, halves: Halves, weights: Mapping[str, Constant], dtype: torch.dtype) -> None:
        self._halves, self._weights, self._dtype = halves, weights, dtype

    def body(self, step: Step) -> Tensor:
        return self._halves.body(Run(step), self._weights, self._dtype)

    def final_norm(self, hidden: Tensor) -> Tensor:
        return hidden

    def head(self, hidden: Tensor) -> Tensor:
        return self._halves.head(hidden, self._weights, self._dtype)
