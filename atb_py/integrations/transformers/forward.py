"""The forward that stands in for a model's own: it serves a call, or says why the stock forward has to."""

import inspect
import warnings
from typing import Any, get_args

import numpy as np
import torch
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from atb_py.errors import AtbError, expect, naming
from atb_py.integrations.transformers.cache import can_adopt
from atb_py.integrations.transformers.engine import Engine, Watch

_SERVED = {
    "input_ids",
    "attention_mask",
    "position_ids",
    "cache",
    "labels",
    "use_cache",
    "logits_to_keep",
    "return_dict",
}
_IDLE = (
    "tokenizer",
    "assistant_tokenizer",
)  # `generate` hands these on, as for stop strings, and no forward reads them
_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


def accelerate(model: Any) -> None:
    with naming("accelerate"):
        own = vars(model).get("forward")
        expect(own is None or isinstance(own, Forward), "model", "its class's forward", "one that was replaced")
        engine, model.forward = Engine(model), Forward(model)
        model.forward._seen = Watch(model), engine  # the new forward is part of what is watched


def restore(model: Any) -> None:
    if isinstance(vars(model).get("forward"), Forward):
        del model.forward


class _UnservedError(Exception):
    """Says what the call has that we do not serve."""


def _decline_if(condition: object, what: str) -> None:
    if condition:
        raise _UnservedError(what)


class Forward:
    def __init__(self, model: Any) -> None:
        self._model, self._warned = model, set[str]()
        stock = inspect.unwrap(type(model).forward)
        self._has_usual_loss = "loss_function" in stock.__code__.co_names
        returns = inspect.signature(stock).return_annotation
        kinds = (
            kind for kind in get_args(returns) or [returns] if "cache" in getattr(kind, "__dataclass_fields__", ())
        )
        self._output_class = next(kinds, CausalLMOutputWithPast)
        # The engine, or why the model as it was last seen cannot have one.
        self._seen: tuple[Watch, Engine | str] | None = None

    def __reduce__(self) -> Any:
        """A copy of the model packs its own weights."""
        return Forward, (self._model,)

    @property
    def __wrapped__(self) -> Any:
        """The stock forward. `generate` reads its signature."""
        return type(self._model).forward.__get__(self._model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        try:
            return self._serve(self._named(args, kwargs))
        except _UnservedError as unserved:
            reason = str(unserved)
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"atb-py does not serve {reason}; the stock forward runs instead", stacklevel=2)
        return self.__wrapped__(*args, **kwargs)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments that ask for something."""
        named = dict(kwargs)
        if args:
            named |= inspect.signature(self.__wrapped__).bind(*args, **kwargs).arguments
            named.pop("kwargs", None)
        for name in _IDLE:
            named.pop(name, None)
        if named.get("cache") is None:
            named["cache"] = named.pop("past_key_values", None)
        for name in _OUTPUTS:
            named[name] = named.get(name, getattr(self._model.config, name, None)) or None
        return {name: value for name, value in named.items() if value is not None}

    def _engine(self) -> Engine:
        if not self._seen or not self._seen[0].holds():
            self._seen = None  # frees the old weights first
            try:
                self._seen = Watch(self._model), Engine(self._model)
            except AtbError as error:
                self._seen = Watch(self._model), f"the model as it is now ({error})"
        if isinstance(engine := self._seen[1], str):
            raise _UnservedError(engine)
        return engine

    def _serve(self, given: dict[str, Any]) -> Any:
        model, config = self._model, self._model.config.get_text_config()
        _decline_if(torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters()), _GRADIENTS)
        _decline_if(model.training and _has_noise(config), "dropout")
        _decline_if(given.keys() - _SERVED, ", ".join(sorted(given.keys() - _SERVED)))
        engine = self._engine()
        _decline_if(torch.is_autocast_enabled(engine.device.type), "autocast")

        ids: Any = given.get("input_ids")
        cache, keep = given.get("cache"), given.get("logits_to_keep", 0)
        _decline_if(not _is_matrix(ids) or ids.dtype not in (torch.int32, torch.int64), "input_ids other than [B, S]")
        _decline_if(not isinstance(keep, int) or keep < 0, "logits_to_keep other than a count")
        if cache is None:
            cache = DynamicCache()
        _decline_if(not can_adopt(cache, engine.layout, len(ids)), f"this {type(cache).__name__}")
        past = int(cache.get_seq_length())
        mask = _mask(given.get("attention_mask"), (len(ids), past + ids.shape[1]), engine.window)
        real = mask[:, past:]
        _decline_if(not real.any(1).all(), "a row that is all padding")
        _decline_if(keep and not real[:, -keep:].all(), "the logits of padding (pad on the left to generate)")
        _decline_if("labels" in given and not real.all(), "a loss over a padded batch")
        _decline_if("labels" in given and not self._has_usual_loss, "a loss of the model's own")
        # OPT and its like then count their positions from the mask.
        counts = "position_ids" not in given and not getattr(config, "rope_parameters", None)
        _decline_if(counts and (mask[:, 1:] > mask[:, :-1]).any(), "padding on the left without position_ids")
        positions = _positions(given, real.shape, past)

        logits = engine.logits(cache, ids.cpu().numpy(), positions, mask, keep)
        loss = model.loss_function(logits, given["labels"], engine.vocabulary) if "labels" in given else None
        returns_cache = "cache" in given or given.get("use_cache", getattr(config, "use_cache", True))
        output = self._output_class(loss=loss, logits=logits, cache=cache if returns_cache else None)
        return output if given.get("return_dict", model.config.return_dict) else output.to_tuple()


_GRADIENTS = "gradients (call the model under torch.no_grad())"


def _has_noise(config: Any) -> bool:
    return any(value for name, value in vars(config).items() if "drop" in name or "jitter" in name)


def _is_matrix(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.dim() == 2 and tensor.numel() > 0


def _mask(given: Any, shape: tuple[int, int], window: int | None) -> np.ndarray:
    if given is None:
        return np.ones(shape, bool)
    _decline_if(not _is_matrix(given) or given.shape != shape, "a custom attention_mask")
    mask: np.ndarray = given.bool().cpu().numpy()
    if window and shape[1] > window:
        # The stock window counts the padding within it, which we never store.
        stretches = (np.diff(mask, prepend=False) & mask).sum(1)
        _decline_if((stretches > 1).any(), "a sliding window or a recurrent state over padding between tokens")
    return mask


def _positions(given: dict[str, Any], shape: tuple[int, ...], past: int) -> np.ndarray:
    if (tensor := given.get("position_ids")) is None:
        return np.broadcast_to(np.arange(past, past + shape[1]), shape)
    fits = _is_matrix(tensor) and tensor.shape in (shape, (1, shape[1])) and not tensor.is_floating_point()
    _decline_if(not fits, "position_ids other than integers [B, S]")
    positions = np.broadcast_to(tensor.cpu().numpy(), shape)
    # Without a mask, transformers takes a jump in the positions for the start of another sequence.
    _decline_if("attention_mask" not in given and (np.diff(positions) != 1).any(), "sequences packed into one row")
    return positions
