"""Judges a config.json before any weight is fetched or read."""

from collections.abc import Mapping
from typing import Any

from atb_py.errors import expect, naming
from atb_py.models.checkpoints.schemes.methods import scheme_of
from atb_py.models.families.choosing import define
from atb_py.models.families.definition import Definition


def read_config(raw: Mapping[str, Any], origin: str = "config.json") -> Definition:
    """Refuses a model, or a kind of quantization, that cannot be run right."""
    expect(isinstance(raw, Mapping), "config", "a mapping", type(raw).__name__)
    with naming(origin):
        scheme_of(raw)
    return define(raw, origin)
