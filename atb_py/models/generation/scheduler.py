"""The running batch: which requests have memory, what the next step holds, and what becomes of its logits."""

from collections import deque
from collections.abc import Iterable, Sequence

from atb_py.errors import AtbError
from atb_py.models.families.lora import LoraBatch, LoraStack
from atb_py.models.generation.batching import Run
from atb_py.models.generation.chain import BLOCK_SIZE, STEP_SEQUENCES, STEP_TOKENS
from atb_py.models.generation.drafting import Drafter, Drafts
from atb_py.models.generation.interrupts import uninterrupted
from atb_py.models.generation.request import Request
from atb_py.models.generation.stepping import Outcome, Stepper

# A request's share of a step: its next tokens, and then each drafted token as a run of its own, to get its logits.
_Work = dict[Request, list[Run]]


class Scheduler:
    """Any thread may add to `arrivals`. One at a time may step."""

    def __init__(self, stepper: Stepper, drafter: Drafter | None) -> None:
        self.arrivals = deque[Request]()
        self._stepper, self._pool, self._drafter = stepper, stepper.pool, drafter
        self._adapters, self._rope_limit = LoraStack(stepper.decoder.device), stepper.decoder._config.rope_limit
        self._running: list[Request] = []
        self._spoilt: list[Request] = []  # what the model has read of these is of no more use

    def step(self) -> None:
        """If the model fails or is interrupted, no request has changed, and the step can be made again.

        K and V are then just written once more. A state may have moved on, so its sequence goes back to a saved one.
        """
        if self.arrivals or self._spoilt or any(request.ended for request in self._running):
            with uninterrupted():
                self._retire()
                self._admit()
        if scored := next((request for request in self._running if request.scores is not None), None):
            self._score(scored)
        elif work := self._share_step():
            outcomes = self._stepper([run for runs in work.values() for run in runs], self._prepare(work))
            with uninterrupted():
                self._accept(work, outcomes)
                self._retire()

    def abandon_all(self) -> None:
        """For the child of a fork, in which the thread that was stepping is gone, and so is the end of its step."""
        for request in (*self._running, *self.arrivals):
            request.error = AtbError("the process forked during this call")
        self._running, self._spoilt, self._drafter = [], [], None
        self.arrivals.clear()
        self._pool.clear()

    def _retire(self) -> None:
        """Those that are spoilt go back to the head of the queue, with all their tokens for a prompt."""
        for request in [request for request in self._running if request.ended or request in self._spoilt]:
            self._running.remove(request)
            self._pool.take_back(request)
            if self._drafter:
                self._drafter.forget(request)
        self.arrivals.extendleft(reversed(self._spoilt))
        self._spoilt = []

    def _admit(self) -> None:
        """In the order of arrival. One whose next block another is about to fill lets that one go first."""
        if not self._running:
            self._pool.suit([request.limit for request in tuple(self.arrivals) if not request.ended][:STEP_SEQUENCES])
        coming = {key for request in self._running for key in self._unfilled(request)}
        deferred: list[Request] = []
        while self.arrivals and len(self._running) + len(deferred) < STEP_SEQUENCES:
            request = self.arrivals.popleft()
            if request.ended:
                continue
            request.scale_rope(self._rope_limit, request.prompt_length)
            loan = self._pool.loan_for(request, request.limit, fresh=request.scores is not None)
            if not coming.isdisjoint(request.keys(len(request.tokens) - 1)[loan.seen : loan.seen + 1]):
                deferred.append(request)
            elif self._pool.lend(request, loan):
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
        decoding = [request for request in self._running if request.is_decoding]
        drafts: Drafts = {}
        if self._drafter and decoding and len(decoding) == len(self._running):
            with uninterrupted():
                drafts = self._drafter.propose(decoding)
        work: _Work = {}
        for request in decoding:
            tokens = [request.tokens[-1], *drafts.get(request, ())]
            count = self._pool.extend(request, min(len(tokens), self._horizon(request) - request.cached))
            work[request] = [self._run(request, request.cached + i, tokens[i : i + 1]) for i in range(count)]
        room = STEP_TOKENS - len(work)
        for request in self._running:
            if room and request not in work:
                work[request] = [run := self._next_run(request, room)]
                room -= len(run.tokens)
        return work

    def _next_run(self, request: Request, most: int) -> Run:
        start, count = request.cached, self._pool.extend(request, min(most, len(request.tokens) - request.cached))
        return self._run(request, start, request.tokens[start : start + count])

    def _run(self, request: Request, start: int, tokens: list[int]) -> Run:
        return Run(request, start, tokens, request.draw(start + len(tokens)) if self._stepper.chooses else None)

    def _horizon(self, request: Request) -> int:
        """The length up to which it can go on from what it has read. Past that, its rope switches."""
        limit = self._rope_limit
        return limit.length if limit and limit.switches and not request.scaled_for else request.limit

    def _prepare(self, work: _Work) -> LoraBatch | None:
        """Gives the adapters of its tokens."""
        counts = [runs[-1].end - runs[0].start for runs in work.values()]
        lora = self._adapters.batch([request.adapter for request in work], counts)
        if self._pool.units.rows:
            self._spoilt = list(work)  # until the step is accepted
        return lora

    def _accept(self, work: _Work, outcomes: Sequence[Outcome]) -> None:
        first = 0
        for request, runs in work.items():
            try:
                self._advance(request, runs, outcomes[first : first + len(runs)])
            except Exception as error:  # it is this request's alone, and its own caller raises it
                request.error = error
            first += len(runs)
        self._spoilt = [request for request in work if len(request.tokens) > self._horizon(request)]

    def _advance(self, request: Request, runs: Sequence[Run], outcomes: Iterable[Outcome]) -> None:
        """A draft's logits count only if its token is the one that was chosen. Later steps overwrite its K and V."""
        taken = 0
        for run, outcome in zip(runs, outcomes, strict=True):
            if taken and (request.ended or run.tokens[0] != request.tokens[-1]):
                break
            request.cached, taken = run.end, taken + 1
            if request.cached == len(request.tokens):
                request.advance(outcome)
        self._pool.settle(request)
        if self._drafter and len(runs) > 1:
            self._drafter.note(request, len(runs) - 1, taken - 1)

    def _score(self, request: Request) -> None:
        assert request.scores is not None
        run = self._next_run(request, STEP_TOKENS)
        request.scores[run.start : run.end] = self._stepper.every_logit(run, self._prepare({request: [run]}))
        with uninterrupted():
            request.cached, self._spoilt = run.end, []
            self._pool.settle(request)
            request.finish_reason = "length" if run.end == len(request.tokens) else None
            self._retire()
