"""The split that most CPU kernels share, on any number of cores. tests/native audits the kernels themselves."""

from hypothesis import given, settings
from hypothesis import strategies as st

from atb_py.tiling.base.platform import Platform, even_pieces
from atb_py.tiling.base.struct import RangeTiling

from helpers import seeded

counts = st.integers(0, 3000) | st.integers(0, 2**40)


@settings(seeded, max_examples=30)
@given(counts, counts, st.sampled_from([1, 8, 64]))
def test_every_item_has_one_block_and_every_block_an_item(items, item_work, multiple):
    for cores in range(1, 193):
        tiling = RangeTiling().split(Platform("cpu", cores, 1 << 19), items, item_work, multiple)
        assert (tiling.blocks - 1) * tiling.per_block < items <= tiling.blocks * tiling.per_block
        assert tiling.per_block % multiple == 0


@settings(seeded)
@given(counts, st.integers(1, 5000))
def test_even_pieces_are_the_fewest_within_the_limit(total, limit):
    size = even_pieces(total, limit)
    assert 1 <= size <= limit
    assert -(-total // size) == -(-total // limit)
