"""The unit calls as `torch.ops.atb_py.*`, which is what torch.compile and torch.export record for them.

An operator runs its unit call, and has its arguments. Its fake kernel traces that same call, so shapes are
checked and inferred in one place.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from atb_py.errors import AtbError
from atb_py.functional.attention import attention, paged_attention, reshape_and_cache, rope, self_attention
from atb_py.functional.experts import grouped_linear, route
from atb_py.functional.headline import colwise_mul, norm_rope_concat, pad, rope_matrix, trig, unpad
from atb_py.functional.layers import activation, elewise, layer_norm, linear, rms_norm, softmax, swiglu
from atb_py.functional.shapes import concat, gather, slice, split, transpose
from atb_py.graphs.ir.constants import Snapshots
from atb_py.graphs.ir.graph import Value
from atb_py.graphs.running.gradients import NO_GRADIENT
from atb_py.graphs.tracing.traced import Traced
from atb_py.graphs.tracing.tracer import Tracer
from atb_py.ops.norm_rope_concat import NormRopeConcat
from atb_py.tiling.base.spec import TensorSpec

# For each operator: its unit call, taking the operator's arguments.
UNIT_CALLS: dict[Any, Callable[..., Any]] = {}

_library = torch.library.Library("atb_py", "FRAGMENT")


def stand_in(tracer: Tracer, shape: Sequence[int], dtype: torch.dtype) -> Traced:
    return Traced(tracer, Value(TensorSpec(shape, dtype)))


def _define(schema: str, function: Callable[..., Any], fake: Callable[..., Any] | None = None) -> None:
    name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.atb_py, packet), overload or "default")
    names = [argument.name for argument in operator._schema.arguments]

    def by_name(*args: Any, **kwargs: Any) -> Any:
        return function(**dict(zip(names, args, strict=False)), **kwargs)

    UNIT_CALLS[operator] = by_name
    _library.impl(name, by_name, "CompositeExplicitAutograd")
    _library.impl(name, fake or partial(_fake, by_name), "Meta")
    _library.impl(name, partial(_without_gradient, operator), "Autograd")


def _fake(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    first = next(leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
    tracer = Tracer(first.device, Snapshots())
    args, kwargs = tree_map_only(torch.Tensor, lambda x: stand_in(tracer, x.shape, x.dtype), (args, kwargs))
    return tree_map_only(Traced, lambda x: first.new_empty(x.shape, dtype=x.dtype), function(*args, **kwargs))


def _without_gradient(operator: Any, *args: Any, **kwargs: Any) -> Any:
    leaves = tree_leaves((args, kwargs)) if torch.is_grad_enabled() else []
    tracked = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    if tracked and operator._schema.is_mutable:
        raise AtbError(f"{operator}: {NO_GRADIENT}")
    with torch.no_grad(), torch._C._AutoDispatchBelowAutograd():
        results = operator(*args, **kwargs)
    if not tracked:
        return results
    marked = iter(_FailingBackward.apply(tree_leaves(results), *tracked))  # type: ignore[no-untyped-call]
    return tree_map_only(torch.Tensor, lambda _: next(marked), results)


class _FailingBackward(torch.autograd.Function):
    """Compilers trace the backward pass ahead of time, so it fails only when it is run."""

    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        context.inputs = [(x.shape, x.dtype) for x in inputs]
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        refusal = torch.ops.atb_py._no_gradient(gradients)
        return None, *(refusal.to(dtype).expand(shape) for shape, dtype in context.inputs)


def _refuse(_gradients: Sequence[torch.Tensor]) -> None:
    raise AtbError(NO_GRADIENT)


_library.define("_no_gradient(Tensor[] gradients) -> Tensor")
_library.impl("_no_gradient", _refuse, "CompositeExplicitAutograd")
_library.impl("_no_gradient", lambda gradients: gradients[0].new_empty(()), "Meta")


def _trig_into(x: torch.Tensor, out_sin: torch.Tensor, out_cos: torch.Tensor) -> torch.Tensor:
    return trig(x, out=(out_sin, out_cos, None))[2]


def _fake_trig_into(x: torch.Tensor, out_sin: torch.Tensor, out_cos: torch.Tensor) -> torch.Tensor:
    tan: torch.Tensor = _fake(trig, x)[2]
    check_out(out_sin, tan)
    check_out(out_cos, tan)
    return tan


def check_out(out: torch.Tensor, result: torch.Tensor) -> None:
    if out.shape != result.shape or out.dtype != result.dtype:
        raise AtbError(f"out: expected {result.dtype}{list(result.shape)}, got {out.dtype}{list(out.shape)}")


def _write_cache(**tensors: torch.Tensor) -> None:
    reshape_and_cache(**tensors)


_THREE = "(Tensor, Tensor, Tensor)"
_ATTENDING = "float? scale=None, bool causal={}, int? window=None"
_JOINT = ", ".join(
    [
        "Tensor query, Tensor key, Tensor value",
        *(f"Tensor? {name}=None" for name in NormRopeConcat.inputs[3:]),
        "int norm_type=0, int norm_added_type=0, int rope_type=0, int concat_order=0, float eps=1e-5",
    ]
)

_define("pad(Tensor tmp_out, Tensor seq_len) -> Tensor", pad)
_define(f"unpad(Tensor input_ids, Tensor cum_offsets_now, Tensor token_num, Tensor seq_len) -> {_THREE}", unpad)
_define("rope_matrix(Tensor x, Tensor y, Tensor sin, Tensor cos) -> Tensor", rope_matrix)
_define("colwise_mul(Tensor mat, Tensor vec) -> Tensor", colwise_mul)
_define("trig(Tensor x, Tensor(a!) out_sin, Tensor(b!) out_cos) -> Tensor", _trig_into, _fake_trig_into)
_define(f"sin_cos_tan(Tensor x) -> {_THREE}", trig)
_define(f"norm_rope_concat({_JOINT}) -> {_THREE}", norm_rope_concat)
_define(f"norm_rope_concat_training({_JOINT}) -> Tensor[]", partial(norm_rope_concat, is_training=True))

_define("linear(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor", linear)
_define(f"rms_norm(Tensor x, Tensor? gamma=None, float eps={2.0**-23}) -> Tensor", rms_norm)
_define("add_rms_norm(Tensor x, Tensor residual, Tensor? gamma, float eps) -> (Tensor, Tensor)", rms_norm)
_define("layer_norm(Tensor x, Tensor? gamma=None, Tensor? beta=None, float eps=1e-5) -> Tensor", layer_norm)
_define(
    "add_layer_norm(Tensor x, Tensor residual, Tensor? gamma, Tensor? beta, float eps) -> (Tensor, Tensor)", layer_norm
)
_define("swiglu(Tensor x) -> Tensor", swiglu)
_define("softmax(Tensor x, int[1] dim=-1) -> Tensor", softmax)
_define("activation(Tensor x, str activation_type) -> Tensor", activation)
_define("elewise(Tensor x, Tensor? y, str elewise_type) -> Tensor", elewise)

_define("rope(Tensor q, Tensor k, Tensor cos, Tensor sin, bool interleave=False) -> (Tensor, Tensor)", rope)
_define("rope_q(Tensor q, Tensor cos, Tensor sin, bool interleave=False) -> Tensor", partial(rope, k=None))
_define(
    "reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slots) -> ()",
    _write_cache,
)
_define(f"attention(Tensor q, Tensor k, Tensor v, Tensor? mask=None, {_ATTENDING.format(False)}) -> Tensor", attention)
_define(
    f"self_attention(Tensor q, Tensor k, Tensor v, Tensor seq_len, {_ATTENDING.format(False)}) -> Tensor",
    self_attention,
)
_define(
    "paged_attention(Tensor q, Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor seq_lens, "
    f"Tensor? query_start_loc=None, {_ATTENDING.format(True)}) -> Tensor",
    paged_attention,
)
_define("route(Tensor logits, int k, bool normalize=True) -> (Tensor, Tensor)", route)
_define(
    "grouped_linear(Tensor x, Tensor weight, Tensor experts, Tensor? weights=None, bool swiglu=False) -> Tensor",
    grouped_linear,
)

_define("gather(Tensor x, Tensor indices, int axis=0, int batch_dims=0) -> Tensor", gather)
_define("split(Tensor x, SymInt[] parts, int dim=0) -> Tensor[]", split)
_define("concat(Tensor[] tensors, int dim=0) -> Tensor", concat)
_define("transpose(Tensor x, int[] perm) -> Tensor", transpose)
_define("slice(Tensor x, SymInt[] offsets, SymInt[] size) -> Tensor", slice)
