"""The memory of layers with windows, latents and states, on a stand-in model that checks all that it reads."""

import math
import random
from types import SimpleNamespace

import pytest
import torch

from atb_py.models.families.definition import RopeLimit
from atb_py.models.families.step import LayerSpec
from atb_py.models.generation.drafting import Lookup, SmallModel
from atb_py.models.generation.kv_pool import KVPool, layout_of
from atb_py.models.generation.request import Request
from atb_py.models.generation.scheduler import Scheduler
from atb_py.models.generation.stepping import Stepper
from atb_py.ops.collectives.collective import Ranks

VOCABULARY, PRIME = 5, 4093
FULL, LATENT = LayerSpec(((1, 2), (1, 2))), LayerSpec(((1, 3),), torch.float64)
WINDOW, NARROW, SHARING = FULL._replace(window=40), FULL._replace(window=7), LayerSpec(window=40)
STATE = LayerSpec(states=((5, 7), (3,)))
MODELS = {
    "windows alone": ([WINDOW, NARROW], None),
    "some windows": ([WINDOW, FULL, WINDOW, SHARING], None),
    "states": ([STATE, LATENT, STATE], None),
    "states alone": ([STATE], None),
    "all kinds": ([STATE, WINDOW, FULL], None),
    "a dynamic rope": ([FULL, WINDOW], RopeLimit(70, switches=False)),
    "a rope that switches": ([FULL, WINDOW], RopeLimit(70, switches=True)),
    "states and a dynamic rope": ([FULL, STATE], RopeLimit(70, switches=False)),
}


def mixed(*numbers):
    return hash(numbers) % PRIME


class Toy:
    """Each layer mixes all that it may see into one number, so any stale or misplaced value changes the logits."""

    device, _ranks, _weight_bytes = torch.device("cpu"), Ranks(), 0

    def __init__(self, specs, rope_limit=None):
        self.layer_specs, self.tokens_read, self.fails = specs, 0, lambda: False
        self._config = SimpleNamespace(context_length=4096, vocab_size=VOCABULARY, rope_limit=rope_limit)
        self.step = lambda *args, **extras: self._step(*args, **extras)
        self.step._setup = lambda *_, **__: None

    def _embedded(self, token, rope_length):
        length, switches = self._config.rope_limit or (math.inf, False)
        return mixed(token, 0 if rope_length <= length else switches or rope_length)

    def _step(self, batch, kv, window_table=None, window_slots=None, state_ids=None, rope_lengths=None):
        starts, positions = batch.query_start_loc.tolist(), batch.positions.tolist()
        owners = [s for s in range(len(starts) - 1) for _ in range(starts[s], starts[s + 1])]
        x = list(
            map(self._embedded, batch.token_ids.tolist(), positions if rope_lengths is None else rope_lengths.tolist())
        )
        for spec, tensors in zip(self.layer_specs, kv, strict=True):
            windowed = spec.window and window_table is not None
            table, slots = (window_table, window_slots) if windowed else (batch.block_table, batch.slots)
            for cache in (tensor.numpy() for tensor in tensors[: len(spec.paged)]):
                cache[slots.numpy() // 32, slots.numpy() % 32, 0, -1] = x
                rows = [cache[blocks, :, 0, -1].ravel().tolist() for blocks in table.tolist()]
                x = [mixed(*rows[s][: p + 1][-(spec.window or 0) :]) for s, p in zip(owners, positions, strict=True)]
            for state in (tensor.numpy().reshape(len(tensor), -1) for tensor in tensors[len(spec.paged) :]):
                for t, row in enumerate(state_ids[owners].tolist()):
                    state[row, -1] = x[t] = mixed(float(state[row, -1]) if positions[t] else 0, x[t])
            if self.fails():
                raise KeyboardInterrupt
        self.tokens_read += len(x)
        return torch.eye(VOCABULARY)[[x[end - 1] % VOCABULARY for end in starts[1:]]]

    def truth(self, prompt, count):
        """As transformers generates, with each layer's inputs in a list."""
        tokens, limit, kept = list(prompt), self._config.rope_limit, {}
        read, scaled_for = 0, len(prompt)
        while len(tokens) < len(prompt) + count:
            if limit and limit.switches and len(tokens) == limit.length + 1:
                read, scaled_for, kept = 0, len(tokens), {}
            for p in range(read, len(tokens)):
                x = self._embedded(tokens[p], max(scaled_for, p + 1))
                for i, spec in enumerate(self.layer_specs):
                    for j in range(len(spec.paged)):
                        kept.setdefault((i, j), []).append(x)
                        x = mixed(*kept[i, j][-(spec.window or 0) :])
                    for j in range(len(spec.states)):
                        kept[i, j] = x = mixed(kept.get((i, j), 0), x)
            read = len(tokens)
            tokens.append(x % VOCABULARY)
        return tokens


class Engine:
    def __init__(self, model, size, speculate=None):
        self.model, self.pool, self.steps = model, KVPool(model, size), 0
        self.pool._buffer.fill_(0x3F)
        drafter = SmallModel(speculate, VOCABULARY, self.pool) if isinstance(speculate, Toy) else speculate
        self.scheduler = Scheduler(Stepper(model, self.pool), drafter)

    def run(self, prompts, count):
        requests = [Request(list(prompt), limit=len(prompt) + count) for prompt in prompts]
        self.scheduler.arrivals.extend(requests)
        self.model.tokens_read = self.steps = 0
        while not all(request.ended for request in requests):
            self.steps += 1
            assert self.steps < 3000
            try:
                self.scheduler.step()
            except KeyboardInterrupt:
                continue
        assert [request.tokens for request in requests] == [self.model.truth(prompt, count) for prompt in prompts]
        assert not any(shelf.holders for shelf in self.pool.shelves)
        return [request.tokens for request in requests]


def ids(seed, count):
    return random.Random(seed).choices(range(VOCABULARY), k=count)


@pytest.mark.parametrize("sequences", [1, 3, 20], ids="room for {}".format)
@pytest.mark.parametrize("name", MODELS)
def test_any_series_of_calls_gives_the_plain_tokens_though_steps_fail(name, sequences):
    model, pick, earlier = Toy(*MODELS[name]), random.Random(name + str(sequences)), [ids(0, 200)]
    drafter = {1: Toy(*MODELS[name]), 3: Lookup(), 20: Toy([NARROW])}[sequences]
    engine = Engine(
        model, sequences * layout_of(model).bytes_for(280), None if "state" in name or "all" in name else drafter
    )
    model.fails = lambda: pick.random() < 0.01
    for _ in range(6):
        starts = [
            pick.choice(earlier)[: pick.choice([1, 32, 33, 60, 70, 71, 129, 200])] for _ in range(pick.randint(1, 5))
        ]
        earlier += engine.run(
            [start + ids(pick.random(), pick.choice([0, 1, 40])) for start in starts], pick.randint(1, 40)
        )


def test_a_window_needs_its_own_blocks_and_no_more():
    engine = Engine(Toy([WINDOW, NARROW]), 3 * 2 * 32 * FULL.bytes_per_token)
    engine.run([ids(0, 1500)], 100)
    assert engine.pool.longest == 4096


def test_a_prompt_takes_whole_steps_where_there_is_room():
    engine = Engine(Toy([WINDOW]), 20 * 32 * FULL.bytes_per_token)
    engine.run([ids(0, 2048)], 1)
    assert engine.steps == 4


@pytest.mark.parametrize("specs", [[LATENT] * 3, [WINDOW, FULL, STATE, LATENT]], ids=["latents", "all kinds"])
def test_the_memory_is_what_was_asked_for(specs):
    pool = KVPool(Toy(specs), size := 30 * 3 * 32 * LATENT.bytes_per_token)
    tensors = [tensor for layer in pool.memory for tensor in layer]
    assert size - 32 * (FULL.bytes_per_token + LATENT.bytes_per_token) < sum(x.nbytes for x in tensors) <= size
    assert len(specs) > 3 or pool.longest == 30 * 32


def test_the_division_follows_the_calls():
    """One long sequence wants nearly all of the bytes for its blocks, and many short ones for their states."""
    model = Toy([FULL, LayerSpec(states=((2000,),))])
    engine = Engine(model, layout_of(model).bytes_for(3000))
    for _ in range(2):
        engine.run([ids(0, 2998)], 2)
        engine.run([ids(seed, 3) for seed in range(6)], 10)
        assert engine.steps == 10


@pytest.mark.parametrize("name", ["windows alone", "some windows", "states", "all kinds"])
@pytest.mark.parametrize(("kept", "cost"), [(690, 690 + 9 - 672), (597, 597 + 9 - 576)], ids=["all", "a prompt"])
def test_a_new_turn_reads_only_what_is_new(name, kept, cost):
    """A template may drop the answer's reasoning, and the last tokens of the prompt with it."""
    engine = Engine(Toy(*MODELS[name]), None)
    [tokens] = engine.run([ids(0, 600)], 90)
    engine.run([tokens[:kept] + ids(1, 9)], 1)
    assert engine.model.tokens_read == cost


def test_a_state_is_saved_where_two_prompts_have_parted():
    engine, costs = Engine(Toy(*MODELS["states"]), None), []
    for seed in range(1, 4):
        engine.run([ids(0, 330) + ids(seed, 70)], 2)
        costs.append(engine.model.tokens_read)
    assert costs == [401, 401, 81]
