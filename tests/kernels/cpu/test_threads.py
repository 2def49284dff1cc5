"""The runtime with far more threads than cores, so that they lose their turns at any point."""

import pytest
import torch

import atb_py as atb

from helpers import bits, block_counts, randn, threads


@pytest.mark.parametrize("count", [3, 17, 32])
def test_every_block_runs_once_and_in_its_stage(count):
    """Wide stages, narrow ones that most threads pass by, and more shares than one tally takes."""
    wide, narrow = randn(4096, 512) / 22, randn(512, 4096) / 64

    def layers(x):
        for _ in range(6):
            x = atb.rms_norm(x + atb.linear(atb.linear(x, wide), narrow), torch.ones(512))
        return x

    x = randn(3, 512)
    with threads(1):
        alone = bits(atb.graph(layers)(x))
    with threads(count):
        graph = atb.graph(layers)
        assert max(block_counts(launch)[0] for launch in graph.setup([x]).launches) >= count
        assert all(bits(graph(x)) == alone for _ in range(30))
