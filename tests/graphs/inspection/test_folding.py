from hypothesis import given
from hypothesis import strategies as st

from atb_py.graphs.inspection.folding import Run, fold

from helpers import seeded


def test_layers_fold_between_what_comes_before_and_after():
    assert fold("xy" + "abbc" * 30 + "z") == [Run(0, 2, 1), Run(2, 4, 30), Run(122, 1, 1)]
    assert fold("abab") == [Run(0, 4, 1)]


@seeded
@given(st.lists(st.tuples(st.text("abc", max_size=5), st.integers(1, 9)), max_size=5))
def test_folding_loses_nothing(parts):
    items = "".join(part * times for part, times in parts)
    assert "".join(items[run.start : run.start + run.period] * run.times for run in fold(items)) == items
