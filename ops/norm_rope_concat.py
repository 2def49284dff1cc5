"""NormRopeConcat: prepares Q, K and V for the joint attention of a diffusion transformer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atb_py.extend.op import (
    AtbError,
    Binding,
    Call,
    Choice,
    Lowering,
    Op,
    Operator,
    Outputs,
    Param,
    checks,
    expect,
    rotate,
    statistics,
    unit_call,
    wide,
)
from atb_py.extend.tiling import DType, HeadNorm, NormKind, TensorSpec
from atb_py.tiling.norm_rope_concat import NormRopeConcatTiling


class NormType(Choice):
    """NormRopeConcat's norms: over a head [D], or across a token's heads [N * D]. AFFINE ones take weights.

    >>> flux = atb.NormRopeConcatParam(norm_type=atb.NormType.RMS_NORM_AFFINE)
    """

    NONE = 0
    LAYER_NORM = 1
    LAYER_NORM_AFFINE = 2
    RMS_NORM = 3
    RMS_NORM_AFFINE = 4
    LAYER_NORM_ACROSS_HEADS = 5
    LAYER_NORM_AFFINE_ACROSS_HEADS = 6
    RMS_NORM_ACROSS_HEADS = 7
    RMS_NORM_AFFINE_ACROSS_HEADS = 8
    L2_NORM = 9


class RopeType(Choice):
    """Which values NormRopeConcat rotates into each other: neighbours, or the two halves of a head.

    >>> flux = atb.NormRopeConcatParam(rope_type=atb.RopeType.INTERLEAVE)
    """

    NONE = 0
    INTERLEAVE = 1
    HALF = 2


class ConcatOrder(Choice):
    """Whether NormRopeConcat puts the main stream's tokens before or after the encoder's.

    >>> flux = atb.NormRopeConcatParam(concat_order=atb.ConcatOrder.AFTER_ENCODER)  # the text comes first
    """

    BEFORE_ENCODER = 0
    AFTER_ENCODER = 1


class NormRopeConcatParam(Param):
    """The 16 tensors of `norm_rope_concat`, with None for absent ones -> Q, K, V, and statistics if training.

    >>> image, text = ones(3, 1, 6, 2, 8), ones(3, 1, 4, 2, 8)  # Q, K and V of each stream
    >>> atb.Operation(atb.NormRopeConcatParam("rms_norm", "rms_norm")).forward([*image, *text])[0].shape
    torch.Size([1, 2, 10, 8])
    """

    norm_type: NormType = NormType.NONE
    norm_added_type: NormType = NormType.NONE
    rope_type: RopeType = RopeType.NONE
    concat_order: ConcatOrder = ConcatOrder.BEFORE_ENCODER
    eps: float = 1e-5
    is_training: bool = False

    def _bind(self) -> Binding:
        return Binding(NormRopeConcat(**dict(self)), NormRopeConcat.inputs, required=3)


_STREAMS = ("query", "key", "value", "encoder_query", "encoder_key", "encoder_value")
_NORMED = {"query": 0, "key": 1, "added_query": 3, "added_key": 4}  # and their places among the streams
_AFFINE = tuple(f"norm_{stream}_{part}" for stream in _NORMED for part in ("weight", "bias"))


@dataclass(frozen=True)
class NormRopeConcat(Op):
    inputs = (*_STREAMS, *_AFFINE, "rope_sin", "rope_cos")
    optional = inputs[2:]  # only the planner leaves out the value
    kernel = NormRopeConcatTiling

    norm_type: NormType = NormType.NONE
    norm_added_type: NormType = NormType.NONE
    rope_type: RopeType = RopeType.NONE
    concat_order: ConcatOrder = ConcatOrder.BEFORE_ENCODER
    eps: float = 1e-5
    is_training: bool = False
    with_value: bool = True

    @property
    def output_count(self) -> int:
        return 2 + self.with_value + 8 * self.is_training

    def infer(self, *specs: TensorSpec | None) -> list[TensorSpec]:
        checks.floats(**dict(zip(self.inputs, specs, strict=True)))
        checks.epsilon("eps", self.eps)
        outputs = self._infer_streams(specs[:6])
        self._check_tables(outputs, *specs[-2:])
        for i, (name, place) in enumerate(_NORMED.items()):
            outputs += self._infer_norm(name, place, specs[place], *specs[6 + 2 * i : 8 + 2 * i])
        return outputs

    def _infer_streams(self, specs: Sequence[TensorSpec | None]) -> list[TensorSpec]:
        expect(specs[2] or not self.with_value, "value", "a tensor", None)
        checks.together(encoder_key=specs[4], **({"encoder_value": specs[5]} if self.with_value else {}))
        for name, spec in zip(_STREAMS, specs, strict=True):
            checks.shape(name, spec, "batch", "length", "heads", "width")
        query, key = specs[:2]
        assert query
        assert key
        checks.dtypes([query.dtype], **dict(zip(_STREAMS, specs, strict=True)))
        batch, _, _, width = query.shape
        checks.shape("key", key, batch, "length", "heads", width)
        checks.shape("value", specs[2], *key.shape[:3], "width")
        outputs = []
        for name, main, encoder in zip(_STREAMS[3:], specs[:3], specs[3:], strict=True):
            if main:
                length = specs[4].shape[1] if name == "encoder_value" and specs[4] else "length"
                checks.shape(name, encoder, batch, length, *main.shape[2:])
                total = main.shape[1] + (encoder.shape[1] if encoder else 0)
                outputs.append(TensorSpec((batch, main.shape[2], total, main.shape[3]), query.dtype))
        return outputs

    def _check_tables(self, outputs: list[TensorSpec], sin: TensorSpec | None, cos: TensorSpec | None) -> None:
        checks.together(rope_sin=sin, rope_cos=cos)
        if not self.rope_type:
            return
        if not sin:
            raise AtbError(f"rope_sin: expected a tensor, as rope_type is {self.rope_type.name}, got None")
        checks.shape("rope_sin", sin, "positions", "width")
        checks.shape("rope_cos", cos, *sin.shape)
        head = outputs[0].shape[3]
        expect(0 < sin.shape[1] <= head and sin.shape[1] % 2 == 0, "rope_sin", f"an even width up to {head}", sin)

    def _infer_norm(
        self, name: str, place: int, x: TensorSpec | None, weight: TensorSpec | None, bias: TensorSpec | None
    ) -> list[TensorSpec]:
        kind = self._type(place)
        spec = TensorSpec((0,), DType.FLOAT32)
        if x:
            batch, length, heads, width = x.shape
            across = self._norm(place).across_heads
            for part, given, wanted in zip(("weight", "bias"), (weight, bias), _affine(kind), strict=True):
                if wanted:
                    expect(given, f"norm_{name}_{part}", f"a tensor, as the norm is {kind.name}", None)
                    checks.parameter(f"norm_{name}_{part}", given, heads * width if across else width)
            if self._norm(place).kind == NormKind.LAYER:
                spec = TensorSpec((batch, length, 1 if across else heads, 1), DType.FLOAT32)
        return [spec, spec] if self.is_training else []

    def _type(self, place: int) -> NormType:
        return self.norm_type if place < 3 else self.norm_added_type

    def _norm(self, place: int) -> HeadNorm:
        name = self._type(place).name
        return HeadNorm(NormKind[name.split("_")[0]], name.endswith("ACROSS_HEADS"), self.eps)

    def _chunk(self, width: int) -> int:
        return width // 2 if self.rope_type == RopeType.HALF else 1

    def _used_affine(self, tensors: Sequence[Any]) -> list[Any]:
        """Weight, bias, weight, bias...: None where the norm type has none, as upstream ignores those."""
        wanted = [w and tensors[p] is not None for p in _NORMED.values() for w in _affine(self._type(p))]
        return [tensor if used else None for tensor, used in zip(tensors[6:14], wanted, strict=True)]

    def reference(self, *tensors: Any) -> list[Tensor]:
        streams = [None if x is None else wide(x) for x in tensors[:6]]
        affine, (sin, cos), stats = self._used_affine(tensors), tensors[-2:], []
        for i, place in enumerate(_NORMED.values()):
            x, norm, found = streams[place], self._norm(place), [tensors[0].new_empty(0)] * 2
            if x is not None and norm.kind != NormKind.NONE:
                y = x.flatten(2)[:, :, None] if norm.across_heads else x
                mean, rstd = statistics(norm.kind, y, self.eps)
                y = (y - mean) * rstd
                y = y if affine[2 * i] is None else y * affine[2 * i]
                streams[place] = (y if affine[2 * i + 1] is None else y + affine[2 * i + 1]).reshape(x.shape)
                found = [mean, rstd] if norm.kind == NormKind.LAYER else found
            stats += found

        outputs = []
        for place in range(2 + self.with_value):
            parts = [x for x in (streams[place], streams[place + 3]) if x is not None]
            x = torch.cat(parts[::-1] if self.concat_order else parts, 1).transpose(1, 2)
            if place < 2 and self.rope_type:
                n = min(len(sin), x.shape[2])
                x = torch.cat([rotate(x[:, :, :n], cos[:n], sin[:n], self._chunk(sin.shape[1])), x[:, :, n:]], 2)
            outputs.append(x)
        return outputs + stats if self.is_training else outputs

    def lower(self, emit: Lowering, *views: Any) -> None:
        results = views[len(self.inputs) :]
        count = 2 + self.with_value
        affine = [view and emit.rows(view, view.numel) for view in self._used_affine(views)]
        stats = [view if view.rank == 4 else None for view in results[count:]]
        sin, cos = (emit.rows(view) if self.rope_type else None for view in views[14:16])
        emit.launch(
            NormRopeConcatTiling(
                streams=tuple(map(emit.rows, views[:6])),
                weights=tuple(affine[::2]),
                biases=tuple(affine[1::2]),
                means=tuple(stats[::2]),
                rstds=tuple(stats[1::2]),
                sin=sin,
                cos=cos,
                outputs=results[:count],
                norm=self._norm(0),
                encoder_norm=self._norm(3),
                rotary_chunk=self._chunk(sin.shape[1]) if sin else 1,
                encoder_first=bool(self.concat_order),
            )
        )


def _affine(kind: NormType) -> tuple[bool, bool]:
    """Whether the norm has a weight, and whether it has a bias."""
    return "AFFINE" in kind.name, kind.name.startswith("LAYER_NORM_AFFINE")


class _Unsaid(int):
    """A default of 0 that can be told from a 0 that the caller gave."""


_UNSAID = _Unsaid()


def _norm_type(given: Any, *affine: Tensor | None) -> Any:
    """`affine` has the weight and the bias of a stream's queries, and then of its keys."""
    if given is not _UNSAID:
        return given
    if affine[1] is not None or affine[3] is not None:
        return NormType.LAYER_NORM_AFFINE
    return NormType.NONE if affine[0] is None and affine[2] is None else NormType.RMS_NORM_AFFINE


def _rope_type(given: Any, sin: Tensor | None) -> Any:
    if given is _UNSAID and sin is not None:
        raise AtbError('norm_rope_concat: rope tables need a rope_type: "interleave", "half" or "none"')
    return RopeType.NONE if given is _UNSAID else given


def _types(**given: Any) -> dict[str, Any]:
    affine = [given[name] for name in _AFFINE]
    return {
        "norm_type": _norm_type(given["norm_type"], *affine[:4]),
        "norm_added_type": _norm_type(given["norm_added_type"], *affine[4:]),
        "rope_type": _rope_type(given["rope_type"], given["rope_sin"]),
    }


@unit_call(
    Operator("norm_rope_concat", returns="(Tensor, Tensor, Tensor)", fixed={"is_training": False}, convert=_types),
    Operator("norm_rope_concat_training", fixed={"is_training": True}, convert=_types),
)
def norm_rope_concat(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    encoder_query: Tensor | None = None,
    encoder_key: Tensor | None = None,
    encoder_value: Tensor | None = None,
    norm_query_weight: Tensor | None = None,
    norm_query_bias: Tensor | None = None,
    norm_key_weight: Tensor | None = None,
    norm_key_bias: Tensor | None = None,
    norm_added_query_weight: Tensor | None = None,
    norm_added_query_bias: Tensor | None = None,
    norm_added_key_weight: Tensor | None = None,
    norm_added_key_bias: Tensor | None = None,
    rope_sin: Tensor | None = None,
    rope_cos: Tensor | None = None,
    *,
    norm_type: NormType | int | str = _UNSAID,
    norm_added_type: NormType | int | str = _UNSAID,
    rope_type: RopeType | int | str = _UNSAID,
    concat_order: ConcatOrder | int | str = 0,
    eps: float = 1e-5,
    is_training: bool = False,
    out: Outputs = None,
) -> Call[tuple[Tensor, ...]]:
    """Norms Q and K of both streams [B, S, N, D], joins the streams, rotates, and gives Q, K, V as [B, N, S+E, D].

    Row p of the tables rotates position p of the joined sequence; later positions are not rotated.
    A norm type that is left out follows from the stream's parameters: an RMS norm for weights, and a layer norm for
    weights and biases. Tables need a `rope_type`. A type that is given is obeyed, even if it leaves tensors unused.
    With `is_training`, the mean and rstd of the query, key, added query and added key follow. Those of a stream
    that has no layer norm are empty.

    >>> image, text = ones(3, 1, 6, 2, 8), ones(3, 1, 4, 2, 8)  # Q, K and V of each stream
    >>> q, k, v = atb.norm_rope_concat(*image, *text, norm_type="rms_norm", norm_added_type="rms_norm")
    >>> q.shape
    torch.Size([1, 2, 10, 8])
    """
    main = (norm_query_weight, norm_query_bias, norm_key_weight, norm_key_bias)
    added = (norm_added_query_weight, norm_added_query_bias, norm_added_key_weight, norm_added_key_bias)
    return Call(
        NormRopeConcat,
        *(query, key, value, encoder_query, encoder_key, encoder_value),
        *(*main, *added, rope_sin, rope_cos),
        out=out,
        norm_type=_norm_type(norm_type, *main),
        norm_added_type=_norm_type(norm_added_type, *added),
        rope_type=_rope_type(rope_type, rope_sin),
        concat_order=concat_order,
        eps=eps,
        is_training=is_training,
    )
