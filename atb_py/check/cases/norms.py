"""RmsNorm, LayerNorm and Softmax."""

from collections.abc import Iterator
from math import inf, nan

import torch

import atb_py as atb
from atb_py.check.case import Case, Tensors, group

_SHAPES = ((3, 1), (2, 7), (2, 3, 33), (70, 576), (1, 9001), (0, 8), (5,))


@group()
def rms_norm(t: Tensors) -> Iterator[Case]:
    for shape in _SHAPES:
        yield Case(f"{shape}", atb.rms_norm, t(*shape), t(shape[-1]), eps=1e-6)
        yield Case(f"{shape}, pre-norm", atb.RmsNormParam(2), t(*shape), t(*shape), t(1, shape[-1]))
    yield Case("no gamma", atb.rms_norm, t(3, 20, scale=300))
    yield Case("special values", atb.rms_norm, t.floats([[inf, 1], [nan, 0], [0, 0]]), t(2))
    yield Case("gemma", atb.RmsNormParam(1, {"model_type": "gemma_model"}), t(3, 20), t(20))
    yield Case("rstd over two axes", atb.RmsNormParam(1, {"rstd": True}), t(3, 4, 5), t(4, 5))
    yield Case("post-norm", atb.RmsNormParam(3, post_norm_param={"has_bias": True}), t(3, 20), t(20), t(3, 20), t(20))


@group()
def layer_norm(t: Tensors) -> Iterator[Case]:
    for shape in _SHAPES:
        yield Case(f"{shape}", atb.layer_norm, t(*shape), t(shape[-1]), t(shape[-1]))
    yield Case("a large mean", atb.layer_norm, t.place(t(4, 300) + 100))
    yield Case("equal values", atb.layer_norm, t.floats(torch.full((2, 300), 100.7)))
    yield Case("two axes", atb.LayerNormParam(1, {"begin_norm_axis": 1}), t(3, 4, 5), t(4, 5), t(4, 5))
    zoomed = atb.LayerNormParam(2, pre_norm_param={"zoom_scale_value": 0.5})
    yield Case("pre-norm", zoomed, t(3, 20), t(3, 20), t(20), t(20))
    yield Case("post-norm", atb.LayerNormParam(3), t(3, 20), t(3, 20), t(20), t(20))


@group()
def softmax(t: Tensors) -> Iterator[Case]:
    for shape in _SHAPES:
        yield Case(f"{shape}", atb.softmax, t(*shape, scale=20))
    for axes in ([0], [1], [1, 2], [2, 3]):
        yield Case(f"axes {axes}", atb.SoftmaxParam(axes), t(2, 3, 4, 5))
    yield Case("special values", atb.softmax, t.floats([[-inf, 1], [nan, 0], [-inf, -inf], [inf, 0]]))
