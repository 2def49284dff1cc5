"""A damaged model loads right, or is refused in one line that names its file. tests/fuzz_files.py tries far more."""

import random

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from damaged_models import NAMES, Readers
from helpers import seeded

SLOW = ("traced_config", "traced_tensors", "gguf_architectures")  # each case traces one of transformers' models


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    return Readers(tmp_path_factory.mktemp("damaged"))


@pytest.mark.parametrize("reader", NAMES)
def test_damage_gives_a_right_load_or_a_clear_refusal(readers, reader):
    count = 3 if reader in SLOW else 12

    # hypothesis favours numbers that it finds in the source, so in a wide range any edit would change the cases.
    @settings(seeded, max_examples=count)
    @given(st.integers(0, 2 * count))
    def load(seed):
        note(f"python tests/fuzz_files.py {reader} {seed}")
        readers.outcome(reader, random.Random(seed))

    load()
