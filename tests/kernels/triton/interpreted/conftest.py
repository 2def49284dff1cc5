"""Makes Triton's interpreter faithful in bf16, and stricter than a device.

A kernel fails here if it touches memory outside its tensors, and the lanes that a load masks off hold NaN,
unless it names a value for them.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction, InterpreterBuilder, TensorHandle

_cast, _dot, _launch = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot, GridExecutor.__call__
_load, _store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
_atomic = InterpreterBuilder.create_atomic_rmw
_storages = []
_PURE = {"size", "stride", "rank", "real", "blocks", "clamp", "span", "row_span", "column_span"}
_known = {}  # their results, within one launch


def _widened(handle):
    """The interpreter holds bf16 as its bits, and would compute on those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle(_bf16(handle.data.view(np.int16)).float().numpy(), tl.float32)


def _bf16(bits):
    return torch.from_numpy(np.array(bits)).view(torch.bfloat16)


def _cast_rounding(builder, source, target):
    if target.scalar != tl.bfloat16:
        return _cast(builder, _widened(source), target)
    rounded = torch.from_numpy(_widened(source).data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _check_bounds(pointers, mask):
    touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
    if touched.size:
        low, high = int(touched.min()), int(touched.max()) + pointers.get_element_ty().primitive_bitwidth // 8
        assert any(start <= low and high <= end for start, end in _storages), "an access outside the tensors"


def _strict_load(builder, pointers, mask, other, *rest):
    _check_bounds(pointers, mask)
    dtype = pointers.get_element_ty()
    poison = np.full(pointers.data.shape, -1, f"i{dtype.primitive_bitwidth // 8}")
    other = TensorHandle(poison.view(interpreter._get_np_dtype(dtype)), dtype) if other is None else other
    return _load(builder, pointers, mask, other, *rest)


def _strict_store(builder, pointers, values, mask, *rest):
    _check_bounds(pointers, mask)
    return _store(builder, pointers, values, mask, *rest)


def _strict_atomic(builder, operation, pointers, values, mask, *rest):
    _check_bounds(pointers, mask)
    return _atomic(builder, operation, pointers, values, mask, *rest)


def _launch_within_bounds(executor, **arguments):
    storages = [value.untyped_storage() for value in arguments.values() if isinstance(value, torch.Tensor)]
    _storages[:] = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
    _known.clear()
    arguments.pop("num_stages", None)
    with np.errstate(all="ignore"):
        _launch(executor, **arguments)


def _call_helper(function, *arguments, **named):
    """Without patching the language anew, or repeating what only reads the tiling: most of the interpreter's time."""
    if function.fn.__module__.startswith("triton.") and tl.core not in _known:
        _known[tl.core] = interpreter._patch_lang(function.fn)  # the launch has patched only what our modules see
    if function.fn.__name__ not in _PURE:
        return function.rewrite()(*arguments, **named)
    key = (function, *map(_key, arguments))
    if key not in _known:
        _known[key] = function.rewrite()(*arguments)
    return _known[key]


def _key(value):
    if isinstance(value, tl.tensor):
        return value.handle.data.dtype, value.handle.data.shape, value.handle.data.tobytes()
    return getattr(value, "value", value)


def _gather(_builder, source, indices, axis):
    return TensorHandle(np.take_along_axis(source.data, indices.data, axis), source.dtype.scalar)


InterpreterBuilder.cast_impl = _cast_rounding
InterpreterBuilder.create_dot = lambda builder, a, b, *rest: _dot(builder, _widened(a), _widened(b), *rest)
InterpreterBuilder.create_gather = _gather  # triton-ascend compiles it, but does not interpret it
InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store = _strict_load, _strict_store
InterpreterBuilder.create_atomic_rmw = _strict_atomic
GridExecutor.__call__ = _launch_within_bounds
InterpretedFunction.__call__ = _call_helper
