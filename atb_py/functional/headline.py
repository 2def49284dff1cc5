"""Pad, RopeMatrix, NormRopeConcat, ColwiseMul and Trig, and Pad's partner Unpad."""

from collections.abc import Sequence

from torch import Tensor

from atb_py.graphs.running.units import call
from atb_py.ops.colwise_mul import ColwiseMul
from atb_py.ops.movement.unpad import Unpad
from atb_py.ops.norm_rope_concat import NormRopeConcat
from atb_py.ops.pad import Pad
from atb_py.ops.rope_matrix import RopeMatrix
from atb_py.ops.trig import Trig

Outputs = Sequence[Tensor | None] | None


def pad(tmp_out: Tensor, seq_len: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Each sequence's last row of a ragged [T, H], given lengths [B] or [B, 1]. An empty sequence gives zeros."""
    return call((Pad,), (tmp_out, seq_len, None, None), out)[0]


def unpad(
    input_ids: Tensor, cum_offsets_now: Tensor, token_num: Tensor, seq_len: Tensor, *, out: Outputs = None
) -> tuple[Tensor, ...]:
    """Joins right-padded ids [B, L].

    Gives the ids [1, B*L], the padding before each sequence [B, 1], and the padding before each token [1, B*L].
    """
    return tuple(call((Unpad,), (input_ids, cum_offsets_now, token_num, seq_len), out))


def rope_matrix(x: Tensor, y: Tensor, sin: Tensor, cos: Tensor, *, out: Tensor | None = None) -> Tensor:
    """x * cos + (x @ y) * sin, for x [B, N, S, D], y [D, D] and tables that broadcast to x."""
    return call((RopeMatrix,), (x, y, sin, cos), out)[0]


def colwise_mul(mat: Tensor, vec: Tensor, *, out: Tensor | None = None) -> Tensor:
    """vec[i] * mat[i, j], for complex64 mat [m, n] and vec [m]."""
    return call((ColwiseMul,), (mat, vec), out)[0]


def trig(x: Tensor, *, out: Outputs = None) -> tuple[Tensor, ...]:
    """sin, cos and tan of x. In `out`, None stands for a new tensor."""
    return tuple(call((Trig,), (x,), out))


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
    norm_type: int | str = 0,
    norm_added_type: int | str = 0,
    rope_type: int | str = 0,
    concat_order: int | str = 0,
    eps: float = 1e-5,
    is_training: bool = False,
    out: Outputs = None,
) -> tuple[Tensor, ...]:
    """Norms Q and K of both streams [B, S, N, D], joins the streams, rotates, and gives Q, K, V as [B, N, S+E, D].

    Row p of the tables rotates position p of the joined sequence; later positions are not rotated.
    With `is_training`, the mean and rstd of the query, key, added query and added key follow. Those of a stream
    that has no layer norm are empty.
    """
    streams = (query, key, value, encoder_query, encoder_key, encoder_value)
    main = (norm_query_weight, norm_query_bias, norm_key_weight, norm_key_bias)
    added = (norm_added_query_weight, norm_added_query_bias, norm_added_key_weight, norm_added_key_bias)
    recipe = (NormRopeConcat, norm_type, norm_added_type, rope_type, concat_order, eps, is_training)
    return tuple(call(recipe, (*streams, *main, *added, rope_sin, rope_cos), out))
