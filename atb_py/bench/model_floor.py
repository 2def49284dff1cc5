"""The least time that a language model's token could take."""

import math
from pathlib import Path

from atb_py.bench import bandwidth, floors
from atb_py.bench.timing import Trial
from atb_py.bench.turns import Player, Work
from atb_py.errors import AtbError
from atb_py.models.families.written.definition import Written
from atb_py.models.families.written.weights import EMBEDDING, HEAD, weight_shapes
from atb_py.models.llm import LLM

_LOOKUPS = ("embedding", "gather")  # kernels that read only a few rows of their table


class ModelFloor:
    def __init__(self, llm: LLM, int8: bool, peers: Path) -> None:
        definition = llm._config
        if not isinstance(definition, Written):
            raise AtbError(
                f"the floor is known only for the hand-written families, and not for {definition.model_type}"
            )
        self._config = definition.config
        self._llm, self._weight_bytes = llm, weight_bytes(llm)
        self._reading = bandwidth.reading(peers)
        self._product, self._multiplying = floors.multiplying(int8=int8)

    def of(self, ours: Player) -> tuple[str, Trial]:
        """Whichever takes longer for a token of our last turn: reading the weights and the cache, or the arithmetic."""
        bounds: dict[str, Trial] = {
            "read bandwidth": lambda: self._bytes(ours.work, ours.mean_context) * self._reading(),
            f"{self._product} matrix rate": lambda: (
                self._operations(ours.work, ours.mean_context) * self._multiplying()
            ),
        }
        return max(bounds.items(), key=lambda bound: bound[1]())

    def _bytes(self, work: Work, context: float) -> float:
        cache = self._llm.decoder.kv_spec.bytes_per_token * context if work.room else 0
        return self._weight_bytes / work.tokens + cache

    def _operations(self, work: Work, context: float) -> float:
        config, kv = self._config, self._llm.decoder.kv_spec
        # After the last layer's attention, a prompt's last token goes on alone.
        last = (HEAD, *(f"model.layers.{kv.layers - 1}.{part}" for part in ("mlp", "self_attn.o_proj")))
        spared = (EMBEDDING,) if work.room else (EMBEDDING, *last)
        weights = sum(math.prod(shape) for name, shape in weight_shapes(config).items() if not name.startswith(spared))
        return 2 * weights + 4 * kv.layers * config.num_attention_heads * config.head_size * context


def weight_bytes(llm: LLM) -> int:
    """What a step of decode reads of the plan's constants, at the size in which they are held."""
    schedule = llm.decoder.step.setup([llm._example_batch(1), llm._pool.memory])._schedule
    steps = [step for step in schedule.steps if schedule.tasks[step.task].kernel not in _LOOKUPS]
    read = {schedule.addresses[operand].buffer for step in steps for operand in step.operands}
    return sum(x.nbytes for buffer, x in enumerate(schedule.constants, schedule.tensor_count + 1) if buffer in read)
