"""TopkToppSampling, by ATB's rules. `LLM` samples by transformers' rules, and does not use it."""

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import Field

from atb_py.errors import expect
from atb_py.kernels.lowering import Lowering
from atb_py.ops.base import checks as check
from atb_py.ops.base.op import Composed, Emitter, Op, Value
from atb_py.ops.base.param import Binding, Choice, Param, unsupported
from atb_py.ops.sampling.uniforms import Uniforms, check_seeds, draw
from atb_py.tiling.base.spec import DType, TensorSpec
from atb_py.tiling.base.view import View
from atb_py.tiling.sampling.topk_topp_sampling import OUTSIDE, TopkToppSamplingTiling


class TopkToppSamplingParam(Param):
    """probs [B, V], {k [B, 1]}, p [B, 1], {noise [B, V] or u [B, 1]} -> token [B, 1], its probability, {log_probs}.

    As in ATB, the token that crosses p is dropped, the BATCH modes keep k + 1 tokens and their ties, and a seed
    gives the same draws in every call.

    >>> sample = atb.Operation(atb.TopkToppSamplingParam(topk=2))
    >>> token, probability = sample.forward([tensor([[0.1, 0.7, 0.2]]), tensor([[0.8]])])
    >>> token.item()
    1
    """

    class TopkToppSamplingType(Choice):
        SAMPLING_UNDEFINED = -1
        SINGLE_TOPK_SAMPLING = 0
        BATCH_TOPK_MULTINOMIAL_SAMPLING = 1
        BATCH_TOPK_EXPONENTIAL_SAMPLING = 2
        BATCH_TOPK_MULTINOMIAL_LOGPROBS_SAMPLING = 3
        BATCH_TOPK_EXPONENTIAL_LOGPROBS_SAMPLING = 4
        SAMPLING_MAX = 5

    topk_topp_sampling_type: TopkToppSamplingType = TopkToppSamplingType.SINGLE_TOPK_SAMPLING
    rand_seeds: list[int] = Field(default_factory=list)
    rand_seed: int = 0
    topk: int = 100
    log_probs_size: int = 0

    def _bind(self) -> Binding:
        kind, kinds = self.topk_topp_sampling_type, self.TopkToppSamplingType
        if kind in (kinds.SAMPLING_UNDEFINED, kinds.SAMPLING_MAX):
            raise unsupported("topk_topp_sampling_type", kind)
        if kind == kinds.SINGLE_TOPK_SAMPLING:
            check_seeds("rand_seed", self.rand_seed)
            expect(self.topk >= 1, "topk", "at least 1", self.topk)
            return Binding(SeededSampling(self.rand_seed, self.topk), ("probs", "p"))
        if kind == kinds.BATCH_TOPK_MULTINOMIAL_SAMPLING:
            check_seeds("rand_seeds", *self.rand_seeds)
            return Binding(SeededSampling(tuple(self.rand_seeds)), ("probs", "k", "p"))
        expect(self.log_probs_size >= 0, "log_probs_size", "at least 0", self.log_probs_size)
        op = TopkToppSampling(log_probs=self.log_probs_size if "LOGPROBS" in kind.name else None)
        return Binding(op, ("probs", "k", "p", "noise" if "EXPONENTIAL" in kind.name else "u"))


@dataclass(frozen=True)
class SeededSampling(Composed):
    inputs = ("probs", "k", "p")
    optional = ("k",)

    seeds: int | tuple[int, ...]  # one that the rows draw from in turn, or one for each row
    topk: int = 0

    @property
    def name(self) -> str:
        return "TopkToppSampling"

    @property
    def output_count(self) -> int:
        return 2

    def compose(self, emit: Emitter, probs: Value, k: Value | None, p: Value) -> list[Value]:
        check.shape("probs", probs.spec, "batch", "vocabulary")
        if isinstance(self.seeds, int):
            u = draw(emit, self.seeds, probs.shape[0])
        else:
            expect(
                len(self.seeds) == probs.shape[0], "rand_seeds", f"one for each row of {probs.spec}", len(self.seeds)
            )
            [u] = emit(Uniforms(self.seeds))
        return emit(TopkToppSampling(self.topk), probs, k, p, u)


@dataclass(frozen=True)
class TopkToppSampling(Op):
    """Draws by u, which is uniform, or by noise, which is exponential and pairs with the sorted probabilities."""

    inputs = ("probs", "k", "p", "u", "noise")
    optional = ("k", "u", "noise")
    kernel = TopkToppSamplingTiling
    only_enqueues = True

    topk: int = 0  # without k
    log_probs: int | None = None  # the width of a third result

    @property
    def output_count(self) -> int:
        return 2 if self.log_probs is None else 3

    def infer(
        self, probs: TensorSpec, k: TensorSpec | None, p: TensorSpec, u: TensorSpec | None, noise: TensorSpec | None
    ) -> list[TensorSpec]:
        check.floats(probs=probs, p=p, u=u, noise=noise)
        check.shape("probs", probs, "batch", "vocabulary")
        batch, width = probs.shape
        expect(1 <= width < 2**31, "probs", "from 1 to 2^31 - 1 columns", probs)
        expect(self.topk <= width, "topk", f"at most the {width} columns of probs", self.topk)
        check.indices(k=k)
        check.shape("noise", noise, batch, width)
        for name, spec in (("k", k), ("p", p), ("u", u)):
            check.shape(name, spec, *((batch,) if spec and spec.rank == 1 else (batch, 1)))
        log_probs = [] if self.log_probs is None else [TensorSpec((batch, self.log_probs), DType.FLOAT32)]
        return [TensorSpec((batch, 1), DType.INT32), TensorSpec((batch, 1), probs.dtype), *log_probs]

    def reference(self, probs: torch.Tensor, k: Any, p: torch.Tensor, u: Any, noise: Any) -> list[torch.Tensor]:
        ranked, tokens = probs.double().sort(dim=1, descending=True, stable=True)
        places, mass = torch.arange(probs.shape[1], device=probs.device), ranked.cumsum(1)
        if k is None:
            kept = places < self.topk
        else:
            kept = ranked >= ranked.gather(1, k.long().reshape(-1, 1).clamp(0, len(places) - 1))
        kept = kept & (mass < p.reshape(-1, 1) if noise is None else mass <= p.reshape(-1, 1)) | (places == 0)
        last = kept.sum(1, keepdim=True) - 1
        total = mass.gather(1, last)
        if noise is None:
            place = (mass < u.reshape(-1, 1) * total).sum(1, keepdim=True).minimum(last)
        else:
            place = (ranked / noise).nan_to_num(0, torch.inf).where(kept, -1).argmax(1, keepdim=True)
        results = [tokens.gather(1, place), ranked.gather(1, place)]
        if self.log_probs is None:
            return results
        logs = (ranked / total).log().where(kept, OUTSIDE)
        return [*results, torch.nn.functional.pad(logs, (0, self.log_probs - len(places)), value=OUTSIDE)]

    def lower(
        self, emit: Lowering, probs: View, k: View | None, p: View, u: View | None, noise: View | None, *outputs: View
    ) -> None:
        batch = probs.shape[0]
        emit.launch(
            TopkToppSamplingTiling(
                probs=emit.rows(probs),
                k=k and emit.reshape(k, batch),
                p=emit.reshape(p, batch),
                uniform=u and emit.reshape(u, batch),
                noise=emit.rows(noise),
                token=emit.reshape(outputs[0], batch),
                prob=emit.reshape(outputs[1], batch),
                log_probs=outputs[2] if self.log_probs else None,
                topk=self.topk,
            )
        )
