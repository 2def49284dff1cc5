"""The seeded numbers that ATB samples with: those of glibc's srand and rand, which planning makes a constant."""

import time
from dataclasses import dataclass

import torch

from atb_py.errors import expect
from atb_py.ops.base.op import Emitter, Op, Value
from atb_py.ops.movement.slice import Narrow
from atb_py.tiling.base.spec import DType, TensorSpec

_RAND_MAX = 2**31 - 1
_WARM_UP = 344


def glibc_rand(seed: int, count: int) -> list[int]:
    """An additive generator with lags 3 and 31, whose first state comes from a multiplicative one."""
    state = [seed - 2**32 if seed > _RAND_MAX else seed or 1]
    for _ in range(30):
        state.append(16807 * state[-1] % _RAND_MAX)
    state += state[:3]
    while len(state) < _WARM_UP + count:
        state.append((state[-31] + state[-3]) % 2**32)
    return [value >> 1 for value in state[_WARM_UP:]]


def check_seeds(name: str, *seeds: int) -> None:
    for seed in seeds:
        expect(0 <= seed < 2**32, name, "a seed from 0 to 2^32 - 1", seed)


@dataclass(frozen=True)
class Uniforms(Op):
    """The first `count` numbers in [0, 1] of each seed, one seed after another."""

    inputs = ()

    seeds: tuple[int, ...]
    count: int = 1

    def infer(self) -> list[TensorSpec]:
        return [TensorSpec((len(self.seeds) * self.count,), DType.FLOAT32)]

    def reference(self) -> list[torch.Tensor]:
        draws = [value / _RAND_MAX for seed in self.seeds for value in glibc_rand(seed, self.count)]
        return [torch.tensor(draws, dtype=torch.float32, device="cpu")]


@dataclass(frozen=True)
class ClockUniforms(Op):
    """The same, anew in every call, where the seed is the time in milliseconds."""

    inputs = ()
    pure = False

    count: int

    def infer(self) -> list[TensorSpec]:
        return [TensorSpec((self.count,), DType.FLOAT32)]

    def reference(self) -> list[torch.Tensor]:
        return Uniforms((time.time_ns() // 10**6 % 2**32,), self.count).reference()


def draw(emit: Emitter, seed: int, count: int) -> Value:
    """The start of a longer run, so that one constant serves many batch sizes."""
    run = 512
    while run < count:
        run *= 8
    return emit(Narrow(0, 0, count), *emit(Uniforms((seed,), run)))[0]  # type: ignore[no-any-return]
