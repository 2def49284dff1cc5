"""These tests need a Triton, and a process for each folder: see `make test-triton` and `make test-ascend`."""

import importlib.util
import os

import pytest

from simulated import simulating

if not importlib.util.find_spec("triton"):
    collect_ignore = ["compiled", "interpreted"]
else:
    collect_ignore = ["compiled" if os.environ.get("TRITON_INTERPRET") else "interpreted"]


@pytest.fixture(autouse=True)
def vendor(monkeypatch):
    with simulating(monkeypatch) as vendor:
        yield vendor
