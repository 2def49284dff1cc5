"""Joins constant weights along their output axis, for the fusions that merge projections."""

from collections.abc import Sequence
from functools import partial

import torch

from atb_py.graphs.ir.constants import CodedConstant, Constant, derive, reorder_rows, stack_codes
from atb_py.graphs.ir.graph import Node, Value
from atb_py.graphs.passes.rewriting import Decline
from atb_py.ops.linear.linear import Linear
from atb_py.tiling.base.spec import DType, TensorSpec


def stack_projections(linears: Sequence[Node]) -> tuple[Value, Value | None]:
    """One weight, and one bias if any has one, for plain Linear nodes."""
    weights = [linear.given[1] for linear in linears]
    biases = [linear.input("bias") for linear in linears]
    if not all(value.constant for linear in linears for value in linear.given[1:]):
        raise Decline("weights that are given at the call would have to be copied on every call")
    if len({weight.dtype for weight in weights}) > 1 or any(weight.spec.rank != 2 for weight in weights):
        raise Decline("the weights are not matrices of one dtype")
    sizes = [weight.shape[0] for weight in weights]
    spec = TensorSpec((sum(sizes), weights[0].shape[1]), weights[0].dtype)
    constants = _constants(weights)
    if len({constant.coding for constant in constants}) > 1:
        raise Decline("the weights are not quantized alike")
    if coded := [constant for constant in constants if isinstance(constant, CodedConstant)]:
        weight = stack_codes(coded, spec)
    else:
        weight = derive("stack", constants, spec, _cat, lambda whole, i: whole.split(sizes)[i])
    if not any(biases):
        return Value.of(weight), None
    present = tuple(bias is not None for bias in biases)
    spec = TensorSpec((sum(sizes),), DType.FLOAT32)
    bias = derive(("stack", *sizes, *present), _constants(biases), spec, partial(_cat_biases, sizes, present))
    return Value.of(weight), Value.of(bias)


def separate_halves(projection: Node) -> list[Value | None]:
    """The inputs of a projection whose output columns alternate, for one that gives the even ones first."""
    given = dict(zip(projection.op.input_names, projection.inputs, strict=True))
    for name, axis in (("weight", -2), ("bias", -1)):
        if value := given[name]:
            if not value.constant:
                raise Decline("weights that are given at the call would have to be copied on every call")
            change, undo = partial(_regrouped, axis, (-1, 2)), partial(_regrouped, axis, (2, -1))
            given[name] = Value.of(reorder_rows(("even first", axis), value.constant, change, undo))
    return list(given.values())


def _regrouped(axis: int, sizes: tuple[int, int], tensor: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(tensor, axis, sizes).transpose(axis - 1, axis).flatten(axis - 1, axis)


def _constants(values: Sequence[Value | None]) -> list[Constant]:
    return [value.constant for value in values if value and value.constant]


def _cat(*weights: torch.Tensor) -> torch.Tensor:
    return torch.cat(weights)


def _cat_biases(sizes: Sequence[int], present: Sequence[bool], *biases: torch.Tensor) -> torch.Tensor:
    given = (bias.flatten().float() for bias in biases)
    zeros = partial(torch.zeros, dtype=torch.float32, device=biases[0].device)
    return torch.cat([next(given) if has else zeros(size) for size, has in zip(sizes, present, strict=True)])


def is_plain_linear(node: Node | None) -> bool:
    """A product and perhaps a bias, with nothing fused after them."""
    return bool(node and node.op == Linear() and not node.input("residual"))
