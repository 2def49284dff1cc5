"""What a torch operator's schema says of a call: which tensors it reads, writes or views."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

# These look only at the shape or the dtype of their other arguments.
_READ_FIRST_ONLY = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})


def leaves(args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[Any]:
    values = [*args, *(kwargs or {}).values()]
    return [leaf for x in values for leaf in (leaves(x) if isinstance(x, list | tuple) else [x])]


def map_leaves(
    function: Callable[[Any], Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    return [mapped(function, x) for x in args], {name: mapped(function, x) for name, x in kwargs.items()}


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(function, item) for item in value)
    return function(value)


def name_of(op: OpOverload) -> str:
    return str(op.overloadpacket.__name__)


@cache
def is_composite(op: OpOverload) -> bool:
    """Whether torch itself runs it as other operators."""
    known = torch._C._dispatch_has_kernel(op.name())
    return known and op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def is_view(op: OpOverload) -> bool:
    return bool(op.is_view) or op is torch.ops.aten._unsafe_view.default


def changes_layout(op: OpOverload) -> bool:
    return torch.Tag.inplace_view in op.tags


def _named(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    arguments = op._schema.arguments
    return {a.name: args[i] if i < len(args) else kwargs.get(a.name, a.default_value) for i, a in enumerate(arguments)}


def is_random(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    named = _named(op, args, kwargs)
    return named.get("train", True) is not False and named.get("dropout_p", 1) != 0


def written(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    # This one's schema keeps quiet about its statistics.
    trains = op is torch.ops.aten.native_batch_norm.default and args[5]
    if not (op._schema.is_mutable or trains):
        return []
    named = _named(op, args, kwargs)
    targets = args[3:5] if trains else [named[a.name] for a in op._schema.arguments if a.is_write]
    return [x for x in leaves(targets) if isinstance(x, torch.Tensor)]


def read(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    name = name_of(op)
    if name.startswith(("new_", "sym_")) or name.endswith("_like"):
        return []
    return leaves(args[:1]) if name in _READ_FIRST_ONLY else leaves(args, kwargs)


def functional_twin(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OpOverload | None:
    """`add` for `add_`: the same arguments, and a new tensor in place of the first."""
    name = name_of(op)
    if op.namespace != "aten" or not name.endswith("_") or name.endswith("__") or is_random(op, args, kwargs):
        return None
    packet = getattr(torch.ops.aten, name[:-1], None)
    overloads: list[OpOverload] = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return next((twin for twin in overloads if _arguments(twin) == _arguments(op)), None)


def _arguments(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments]
