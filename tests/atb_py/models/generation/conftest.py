import pytest

from atb_py.models.generation.batching import split
from atb_py.models.generation.stepping import Stepper


@pytest.fixture
def steps(monkeypatch):
    """Takes an LLM, and gives a list that grows by the batch of each of its steps."""
    seen, step = {}, Stepper.__call__

    def counted(self, runs, lora=None):
        seen.get(self.decoder, []).append(split(self.columns(runs))[0])
        return step(self, runs, lora)

    monkeypatch.setattr(Stepper, "__call__", counted)
    return lambda llm: seen.setdefault(llm.decoder, [])
