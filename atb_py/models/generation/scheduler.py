"""The running batch: which requests have memory, what the next step holds, and what becomes of its logits."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from atb_py.errors import AtbError
from atb_py.models.decoder import Decoder
from atb_py.models.families.lora import LoraBatch, LoraStack
from atb_py.models.generation.batching import STEP_TOKENS, Run, batch_of
from atb_py.models.generation.drafting import Drafter, Drafts
from atb_py.models.generation.interrupts import uninterrupted
from atb_py.models.generation.kv_pool import BLOCK_SIZE, KVPool
from atb_py.models.generation.request import Request
from atb_py.models.generation.stepping import Stepper
from atb_py.models.peers import expect_in_step

_STEP_SEQUENCES = 128

# A request's share of a step: its next tokens, and then each drafted token as a run of its own, to get its logits.
_Work = dict[Request, list[Run]]


class Scheduler:
    """Any thread may add to `arrivals`. One at a time may step."""

    def __init__(self, decoder: Decoder, pool: KVPool, drafter: Drafter | None) -> None:
        self.arrivals = deque[Request]()
        self._decoder, self._pool, self._drafter = decoder, pool, drafter
        self._stepper, self._adapters = Stepper(decoder, pool.memory), LoraStack(decoder.device)
        self._running: list[Request] = []

    def step(self) -> None:
        """If the model fails or is interrupted, nothing has changed, and the step can be made again."""
        if self.arrivals or any(request.ended for request in self._running):
            with uninterrupted():
                self._retire()
                self._admit()
        if scored := next((request for request in self._running if request.scores is not None), None):
            self._score(scored)
        elif work := self._share_step():
            logits = self._stepper(batch_of([run for runs in work.values() for run in runs]), self._prepare(work))
            with uninterrupted():
                self._accept(work, logits.numpy())
                self._retire()

    def abandon_all(self) -> None:
        """For the child of a fork, in which the thread that was stepping is gone, and so is the end of its step."""
        for request in (*self._running, *self.arrivals):
            request.error = AtbError("the process forked during this call")
        self._running.clear()
        self.arrivals.clear()
        self._pool.clear()
        self._drafter = None

    def _retire(self) -> None:
        for request in [request for request in self._running if request.ended]:
            self._running.remove(request)
            self._pool.take_back(request)
            if self._drafter:
                self._drafter.forget(request)

    def _admit(self) -> None:
        """In the order of arrival. One whose next block another is about to fill lets that one go first."""
        coming = {key for request in self._running for key in self._unfilled(request)}
        deferred: list[Request] = []
        while self.arrivals and len(self._running) + len(deferred) < _STEP_SEQUENCES:
            request = self.arrivals.popleft()
            if request.ended:
                continue
            known = self._pool.known(request) if request.scores is None else []
            if not coming.isdisjoint(request.keys(len(request.tokens) - 1)[len(known) : len(known) + 1]):
                deferred.append(request)
            elif self._pool.lend(request, request.limit, known):
                self._running.append(request)
                coming.update(self._unfilled(request))
            else:
                deferred.append(request)
                break
        self.arrivals.extendleft(reversed(deferred))

    def _unfilled(self, request: Request) -> list[bytes]:
        waits = self._pool.reuse and request.cached < request.prompt_length
        return request.keys(request.prompt_length)[request.cached // BLOCK_SIZE :] if waits else []

    def _share_step(self) -> _Work:
        """Those that are decoding go before any prompt. Beside a prompt, a step has no idle arithmetic for drafts."""
        decoding = [request for request in self._running if request.cached >= request.prompt_length]
        drafts: Drafts = {}
        if self._drafter and decoding and len(decoding) == len(self._running):
            with uninterrupted():
                drafts = self._drafter.propose(decoding)
        work: _Work = {}
        for request in decoding:
            tokens = [request.tokens[-1], *drafts.get(request, ())]
            work[request] = [Run(request.blocks, request.cached + i, [token]) for i, token in enumerate(tokens)]
        room = STEP_TOKENS - len(work)
        for request in self._running:
            if room and request not in work:
                work[request] = [run := Run.next_of(request, room)]
                room -= len(run.tokens)
        return work

    def _prepare(self, work: _Work) -> LoraBatch | None:
        """Makes sure that every rank has the same work, and gives its adapters."""
        decoder = self._decoder
        if decoder._ranks.size > 1:
            same = [(bool(request.adapter), run.start, run.tokens) for request, runs in work.items() for run in runs]
            expect_in_step(decoder._ranks, decoder.device, same)
        counts = [runs[-1].end - runs[0].start for runs in work.values()]
        return self._adapters.batch([request.adapter for request in work], counts)

    def _accept(self, work: _Work, logits: NDArray[np.float32]) -> None:
        first = 0
        for request, runs in work.items():
            try:
                self._advance(request, runs, logits[first : first + len(runs)])
            except Exception as error:  # it is this request's alone, and its own caller raises it
                request.error = error
            first += len(runs)

    def _advance(self, request: Request, runs: Sequence[Run], logits: NDArray[np.float32]) -> None:
        """A draft's logits count only if its token is the one that was chosen. Later steps overwrite its K and V."""
        taken = 0
        for run, row in zip(runs, logits, strict=True):
            if taken and (request.ended or run.tokens[0] != request.tokens[-1]):
                break
            request.cached, taken = run.end, taken + 1
            if request.cached == len(request.tokens):
                request.advance(row)
        self._pool.share(request)
        if self._drafter and len(runs) > 1:
            self._drafter.note(request, len(runs) - 1, taken - 1)

    def _score(self, request: Request) -> None:
        assert request.scores is not None
        run = Run.next_of(request, STEP_TOKENS)
        request.scores[run.start : run.end] = self._stepper.every_logit(
            batch_of([run]), self._prepare({request: [run]})
        )
        with uninterrupted():
            request.cached = run.end
            request.finish_reason = "length" if run.end == len(request.tokens) else None
            self._retire()
