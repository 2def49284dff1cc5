"""From the tensors of a call to the keys that plans are cached under, and the checks made on a new key."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch

from atb_py.errors import AtbError, expect, naming
from atb_py.tiling.base.spec import MAX_RANK, DType, TensorSpec

Specs = Sequence[TensorSpec | None]
Tensors = Sequence[torch.Tensor | None]


def describe(tensors: Sequence[Any]) -> list[Any]:
    """All that a plan depends on, or that was checked for it. On the path of every call."""
    return [
        None
        if t is None
        else (type(t), t.shape, t.stride(), t.dtype, t.is_cpu or t.device, t.requires_grad, t.is_conj(), t.is_neg())
        for t in tensors
    ]


def recognizer(tensors: Tensors) -> Callable[..., bool]:
    """Says yes only to tensors that `describe` would describe like these, in a fifth of its time."""
    present, types = [tensor is not None for tensor in tensors], list(map(type, tensors))
    if not any(present):
        return lambda *_: False
    # What torch's own compiled code is guarded with.
    guards = torch._C._dynamo.guards.TensorGuards(
        *compress(tensors, present), dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    check: Callable[..., bool] = guards.check
    return check if all(present) else lambda *given: [*map(type, given)] == types and check(*compress(given, present))


def check_tensor(name: str, tensor: Any) -> None:
    """Refuses anything whose values are not plainly in memory."""
    expect(isinstance(tensor, torch.Tensor), name, "a tensor", type(tensor).__name__)
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    expect(plain, name, "a plain tensor", type(tensor).__name__)
    expect(tensor.layout == torch.strided and not tensor.is_nested, name, "a dense tensor", tensor.layout)
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    expect(not wrapped, name, "a plain tensor", "one inside a torch.func transform")
    expect(tensor.dim() <= MAX_RANK, name, f"at most {MAX_RANK} axes", list(tensor.shape))
    with naming(name):
        DType.of(tensor.dtype)
    check_storages([name], [tensor], [extent_of(tensor)])


def check_storages(names: Sequence[str], tensors: Sequence[torch.Tensor], extents: Sequence[int]) -> None:
    """Offloading and sharding shrink a storage, and leave its tensors their shapes. On the path of every call."""
    for i, tensor in enumerate(tensors):
        if extents[i] and tensor.storage_offset() * tensor.itemsize + extents[i] > tensor.untyped_storage().nbytes():
            got = "one whose storage was freed or shrunk"
            raise AtbError(f"{names[i]}: expected a tensor that holds its values, got {got}")


def is_in_memory(tensor: torch.Tensor) -> bool:
    """Whether it passes `check_tensor`, and has values to read."""
    try:
        check_tensor("", tensor)
    except AtbError:
        return False
    return not tensor.is_meta


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether torch has only marked it as conjugated or negated, so that its memory holds other values."""
    return tensor.is_conj() or tensor.is_neg()


def is_flagged(tensor: torch.Tensor | None) -> bool:
    """Whether a call must do more than launch on it."""
    return tensor is not None and (tensor.requires_grad or is_lazy(tensor))


def resolved(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.resolve_conj().resolve_neg()


def spec_of(tensor: torch.Tensor) -> TensorSpec:
    return TensorSpec(tensor.shape, tensor.dtype, None if tensor.is_contiguous() else tensor.stride())


def extent_of(tensor: torch.Tensor) -> int:
    return tensor.nbytes if tensor.is_contiguous() else spec_of(tensor).extent


def common_device(names: Sequence[str], tensors: Sequence[torch.Tensor | None]) -> torch.device:
    given = [(name, tensor) for name, tensor in zip(names, tensors, strict=True) if tensor is not None]
    for name, tensor in given:
        check_tensor(name, tensor)
        first, device = given[0][0], given[0][1].device
        expect(tensor.device == device, name, f"device {device}, like {first}", tensor.device)
    return given[0][1].device if given else torch.device("cpu")
