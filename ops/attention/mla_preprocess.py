"""MlaPreprocess: all of DeepSeek's attention that comes before the softmax, with the keys' up-projection absorbed."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from atb_py.errors import naming
from atb_py.ops.attention.layouts import in_pieces, nz_cache
from atb_py.ops.attention.norm_rope_reshape import cache_side_by_side
from atb_py.ops.attention.reshape_and_cache import ReshapeAndCache
from atb_py.ops.attention.rope import Rope
from atb_py.ops.base import checks as check
from atb_py.ops.base.enums import LatentCacheMode
from atb_py.ops.base.op import Composed, Emitter, Value
from atb_py.ops.base.param import Binding, Choice, Param, unsupported
from atb_py.ops.elementwise.elementwise import cast, plain
from atb_py.ops.linear.int8_linear import Int8Linear
from atb_py.ops.linear.linear import Linear, Matmul
from atb_py.ops.movement.concat import Concat
from atb_py.ops.movement.transdata import plain_weight
from atb_py.ops.movement.views import columns, reshaped
from atb_py.ops.norms.int8_norm import Int8Norm
from atb_py.ops.norms.rms_norm import RmsNorm
from atb_py.ops.norms.to_int8 import ToInt8
from atb_py.tiling.base.heads import NormKind
from atb_py.tiling.base.spec import FLOATS, DType, Shape
from atb_py.tiling.elementwise.elementwise import Opcode

_EPSILON = 1e-6  # ATB's kernel has it built in


class MlaPreprocessParam(Param):
    """x [T, n], gamma0, beta0, scale0, offset0, wdqkv [C + R + A, n], deq0, bias0, gamma1 [A], beta1, scale1, offset1,
    wuq [H * (D + R), A], deq1, bias1, gamma2 [C], cos and sin [T, R], wuk [H, D, C], kv_cache, rope_cache, slots [T],
    ctkv_scale [1], q_nope_scale [H] -> q_nope [T, H, C], kv_cache, q_rope [T, H, R], rope_cache.

    Each int8 product follows an RmsNorm and a quantization. The first gives the latent, its rotary key and the
    second's input. KVCACHE joins each pair: q [T, H, C + R], kv_cache. Inputs that a mode does not read may be empty.
    As in ATB, only the last two fields are read: epsilon is 1e-6, and the rotation is by halves.

    >>> def projection(n, k):  # its norm, its quantization and its int8 product
    ...     return ones(k), zeros(k), ones(1), zeros(1).char(), ones(n, k).char(), ones(n), zeros(n).int()
    >>> inputs = [ones(3, 8), *projection(32 + 16 + 4, 8), *projection(2 * (8 + 16), 4), ones(32), *ones(2, 3, 16)]
    >>> inputs += [ones(2, 8, 32), zeros(1, 4, 1, 48), zeros(0), tensor([0, 1, 2]), ones(1), ones(2)]
    >>> q, kv_cache = atb.Operation(atb.MlaPreprocessParam()).forward(inputs)
    >>> q.shape
    torch.Size([3, 2, 48])
    """

    class QuantMode(Choice):
        PER_TENSOR_QUANT_ASYMM = 0
        PER_TOKEN_QUANT_SYMM = 1
        PER_TOKEN_QUANT_ASYMM = 2
        UNQUANT = 3

    CacheMode: ClassVar = LatentCacheMode

    wdq_dim: int = 0
    q_rope_dim: int = 0
    k_rope_dim: int = 0
    epsilon: float = 1e-5
    q_rotary_coeff: int = 2
    k_rotary_coeff: int = 2
    transpose_wdq: bool = True
    transpose_wuq: bool = True
    transpose_wuk: bool = True
    cache_mode: LatentCacheMode = LatentCacheMode.KVCACHE
    quant_mode: QuantMode = QuantMode.PER_TENSOR_QUANT_ASYMM

    def _bind(self) -> Binding:
        if self.quant_mode > self.QuantMode.PER_TOKEN_QUANT_SYMM:
            raise unsupported("quant_mode", self.quant_mode, because="ATB gives it no meaning")
        return Binding(MlaPreprocess(self.cache_mode, bool(self.quant_mode)), MlaPreprocess.inputs)


class _Projection(NamedTuple):
    gamma: Value
    beta: Value
    scale: Value
    offset: Value
    weight: Value
    deq_scale: Value
    bias: Value


@dataclass(frozen=True)
class MlaPreprocess(Composed):
    inputs = (
        *("x", "gamma0", "beta0", "scale0", "offset0", "wdqkv", "deq0", "bias0"),
        *("gamma1", "beta1", "scale1", "offset1", "wuq", "deq1", "bias1"),
        *("gamma2", "cos", "sin", "wuk", "kv_cache", "rope_cache", "slots", "ctkv_scale", "q_nope_scale"),
    )

    cache_mode: LatentCacheMode
    per_token: bool

    @property
    def output_count(self) -> int:
        return 4 if self.cache_mode else 2

    def compose(self, emit: Emitter, x: Value, *inputs: Value) -> list[Value]:
        gamma, cos, sin, wuk, kv_cache, rope_cache, slots, ctkv_scale, q_nope_scale = inputs[14:]
        check.shape("x", x.spec, "tokens", "width")
        check.shape("cos", cos.spec, x.shape[0], "width")
        check.shape("wuk", wuk.spec, "heads", "width", "latent width")
        check.parameter("gamma2", gamma.spec, wuk.shape[2])
        latent, k_rope, u, q_rope = self._projected(emit, x, inputs[:14], wuk.shape, cos.shape[1])
        [q_nope] = emit(Matmul(False, False, ein_sum=True), u, wuk)
        q_rope, k_rope = emit(Rope(2), q_rope, k_rope, cos, sin)
        if self.cache_mode == LatentCacheMode.INT8_NZCACHE:
            [latent] = emit(Int8Norm(NormKind.RMS, _EPSILON, ("out",)), latent, None, gamma, None, ctkv_scale)
            q_nope = _scaled_to_int8(emit, q_nope, q_nope_scale)
        else:
            [latent] = emit(RmsNorm(_EPSILON), latent, gamma)

        if self.cache_mode == LatentCacheMode.KVCACHE:
            cache_side_by_side(emit, "kv_cache", kv_cache, slots, latent, k_rope)
            return [*emit(Concat(2, 2), q_nope, q_rope), kv_cache]
        for name, rows, cache in (("kv_cache", latent, kv_cache), ("rope_cache", k_rope, rope_cache)):
            self._store(emit, name, rows, cache, slots)
        return [q_nope, kv_cache, q_rope, rope_cache]

    def _projected(self, emit: Emitter, x: Value, inputs: tuple[Value, ...], wuk: Shape, rotary: int) -> list[Value]:
        """The latent and its rotary key, as one head; and the two parts of each query head."""
        down, up = _Projection(*inputs[:7]), _Projection(*inputs[7:])
        (tokens, _), (heads, width, latent), rank = x.shape, wuk, up.gamma.spec.numel
        with naming("wdqkv"):
            joined = self._product(emit, x, down, latent + rotary + rank, first=True)
        *keys, compressed = columns(emit, joined, latent, rotary, rank)
        with naming("wuq"):
            queries = self._product(emit, compressed, up, heads * (width + rotary), first=False)
        keys = [reshaped(emit, key, tokens, 1, key.shape[1]) for key in keys]
        return keys + columns(emit, reshaped(emit, queries, tokens, heads, width + rotary), width, rotary)

    def _product(self, emit: Emitter, x: Value, given: _Projection, outputs: int, *, first: bool) -> Any:
        """The cast is explicit, as the rounding decides what the next quantization gives."""
        weight = plain_weight(emit, given.weight)
        check.shape("weight", weight.spec, outputs, x.shape[1])
        if weight.dtype in FLOATS:
            [y] = emit(Linear(), emit(cast(DType.FLOAT32), x)[0] if first else _normed(emit, x, given), weight)
        elif self.per_token:
            rows, scales = emit(Int8Norm(NormKind.RMS, _EPSILON, ("out", "row_scale")), x, None, *given[:2])
            [y] = emit(Int8Linear(DType.FLOAT32), rows, weight, None, given.deq_scale, scales)
        else:
            [rows] = emit(Int8Norm(NormKind.RMS, _EPSILON, ("out",)), x, None, *given[:4])
            [y] = emit(
                Int8Linear(DType.FLOAT32), rows, weight, given.bias if given.bias.spec.numel else None, given.deq_scale
            )
        return emit(cast(x.dtype), y)[0]

    def _store(self, emit: Emitter, name: str, rows: Value, cache: Value, slots: Value) -> None:
        check.holds(name, cache.spec, rows.spec)
        if not self.cache_mode.is_nz:
            return cache_side_by_side(emit, name, cache, slots, rows)
        pieces = nz_cache(emit, name, cache)
        emit(ReshapeAndCache(), in_pieces(emit, f"the rows for {name}", rows, pieces), None, pieces, None, slots)
        return None


def _normed(emit: Emitter, x: Value, given: _Projection) -> Any:
    check.parameter("gamma", given.gamma.spec, x.shape[1])
    [y] = emit(RmsNorm(_EPSILON, dtype=DType.FLOAT32), x, given.gamma)
    if not given.beta.spec.numel:
        return y
    check.parameter("beta", given.beta.spec, x.shape[1])
    return emit(plain(Opcode.ADD), y, reshaped(emit, given.beta, x.shape[1]))[0]


def _scaled_to_int8(emit: Emitter, q: Value, scales: Value) -> Any:
    check.parameter("q_nope_scale", scales.spec, q.shape[1])
    return emit(ToInt8(), *emit(plain(Opcode.MUL, DType.FLOAT32), q, reshaped(emit, scales, q.shape[1], 1)))[0]
