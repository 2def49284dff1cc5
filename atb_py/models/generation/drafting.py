"""Guesses at a sequence's next tokens, which one step can then check all at once.

A guess decides only which logits are computed ahead. It never decides a token.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq

from atb_py.models.decoder import Decoder
from atb_py.models.generation.batching import Run
from atb_py.models.generation.chain import DRAFT_TOKENS, STEP_TOKENS, Chain
from atb_py.models.generation.kv_pool import KVPool, default_size, layout_of
from atb_py.models.generation.lookup import Trail
from atb_py.models.generation.request import Request
from atb_py.models.generation.stepping import stepper_for
from atb_py.ops.sampling.choose import Draw

Drafts = dict[Request, list[int]]

_MAX_PAUSE = 32


@dataclass
class _Pace:
    """Drafts grow while they are right. While they are wrong from the start, the pauses between them grow."""

    length: int = 4
    pause: int = 0
    misses: int = 0

    def note(self, drafted: int, accepted: int) -> None:
        self.length = min(2 * self.length, DRAFT_TOKENS) if accepted == drafted else max(accepted, self.length // 2, 2)
        self.misses = 0 if accepted else self.misses + 1
        self.pause = min((1 << self.misses) // 2 - 1, _MAX_PAUSE) if self.misses else 0


class Drafter(ABC):
    def __init__(self) -> None:
        self._paces: dict[Request, _Pace] = {}

    def propose(self, decoding: Sequence[Request]) -> Drafts:
        share, wanted = DRAFT_TOKENS // len(decoding) - 1, {}
        for request in decoding if share > 0 else ():
            pace = self._paces.setdefault(request, _Pace())
            if pace.pause:
                pace.pause -= 1
            elif count := min(pace.length, share, request.limit - len(request.tokens) - 1):
                wanted[request] = count
        return self._draft(wanted)

    def note(self, request: Request, drafted: int, accepted: int) -> None:
        self._paces[request].note(drafted, accepted)

    def forget(self, request: Request) -> None:
        self._paces.pop(request, None)

    @abstractmethod
    def _draft(self, wanted: Mapping[Request, int]) -> Drafts:
        """At most so many tokens for each."""


class Lookup(Drafter):
    """Drafts what followed when the sequence last ended as it does now."""

    def __init__(self) -> None:
        super().__init__()
        self._trails = defaultdict[Request, Trail](Trail)

    def note(self, request: Request, drafted: int, accepted: int) -> None:
        super().note(request, drafted, accepted)
        self._trails[request].note(accepted)

    def forget(self, request: Request) -> None:
        super().forget(request)
        self._trails.pop(request, None)

    def _draft(self, wanted: Mapping[Request, int]) -> Drafts:
        return {request: self._trails[request].draft(request.tokens, count) for request, count in wanted.items()}


class SmallModel(Drafter):
    """Drafts a smaller model's greedy tokens. That model has KV memory of its own, for as many tokens."""

    def __init__(self, decoder: Decoder, vocabulary: int, pool: KVPool) -> None:
        super().__init__()
        ours, theirs = layout_of(decoder), pool.layout
        size = min(pool.size * sum(ours.unit_bytes) // sum(theirs.unit_bytes), default_size(decoder))
        self._pool = KVPool(decoder, max(size, ours.bytes_for(1)), reuse=pool.reuse)
        self._step = stepper_for(decoder, self._pool)
        self._vocabulary = min(vocabulary, decoder._config.vocab_size)  # one of them may be padded further
        self._chains: dict[Request, Chain] = {}
        self._step.plan()

    def forget(self, request: Request) -> None:
        super().forget(request)
        if chain := self._chains.pop(request, None):
            self._pool.take_back(chain)

    def _draft(self, wanted: Mapping[Request, int]) -> Drafts:
        chains = {request: chain for request in wanted if (chain := self._follow(request))}
        drafts: Drafts = {request: [] for request in chains}
        while active := {request: chain for request, chain in chains.items() if len(drafts[request]) < wanted[request]}:
            runs = [self._next_run(chain, STEP_TOKENS // len(active)) for chain in active.values()]
            for (request, chain), run, outcome in zip(active.items(), runs, self._step(runs), strict=True):
                chain.cached = run.end
                if not drafts[request]:
                    self._pool.settle(chain)  # up to here the tokens are no guesses
                if chain.cached == len(chain.tokens):
                    token = outcome if isinstance(outcome, int) else int(outcome[: self._vocabulary].argmax())
                    chain.tokens += self._readable([token])
                    drafts[request].append(chain.tokens[-1])
        return drafts

    def _next_run(self, chain: Chain, most: int) -> Run:
        count = self._pool.extend(chain, min(most, len(chain.tokens) - chain.cached))
        return Run.next_of(chain, count)._replace(draw=Draw())

    def _follow(self, request: Request) -> Chain | None:
        """Its chain in our memory, with the wrong guesses taken back and the true tokens added."""
        chain = self._chains.get(request)
        if chain is None:
            chain = Chain(self._readable(request.tokens))
            chain.scale_rope(self._step.decoder._config.rope_limit, request.prompt_length)
            if not self._chains:
                self._pool.suit([request.limit])
            if not self._pool.lend(chain, self._pool.loan_for(chain, request.limit)):
                return None
            self._chains[request] = chain
        # A draft is shorter than a step's rows, so all before those agrees.
        start = max(min(len(chain.tokens), len(request.tokens)) - 2 * DRAFT_TOKENS, 0)
        true = self._readable(request.tokens[start:])
        same = sum(takewhile(bool, map(eq, true, chain.tokens[start:])))
        chain.cached = min(chain.cached, start + same, len(request.tokens) - 1)
        chain.tokens[start:] = true
        return chain

    def _readable(self, tokens: Sequence[int]) -> list[int]:
        return [min(token, self._vocabulary - 1) for token in tokens]
