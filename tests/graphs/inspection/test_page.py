import html
import re
import sys

import torch

import atb_py as atb
from atb_py.graphs.inspection import timing
from atb_py.graphs.inspection.floors import Work

from helpers import ints, randn, refused

X, WEIGHTS = randn(3, 40), randn(12, 40, 40).unbind()


@atb.graph
def layers(x):
    for weight in WEIGHTS:
        x = x + atb.linear(atb.rms_norm(x, WEIGHTS[0][0]), weight)
    return x


def test_repeated_layers_are_shown_once():
    explanation = layers.explain(X)
    assert "0 to 1 repeat, 12 times in all" in explanation
    assert "(and 11 like it)" in explanation
    before, after, _ = re.findall("<svg.*?</svg>", explanation.html(), re.DOTALL)
    assert [(svg.count("12 times"), svg.count('class="node"')) for svg in (before, after)] == [(1, 5), (1, 4)]


def test_the_page_stands_alone_with_tilings_times_and_the_arena(tmp_path):
    layers.explain(X).save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "<dt>depth</dt><dd>40</dd>" in page
    assert "One call takes" in page
    assert page.count("480 bytes at") == 23
    assert not re.search("<script|<link|src=|href=", page)


def test_a_notebook_gets_the_page_and_specs_get_no_times():
    explanation = layers.explain(atb.TensorSpec((3, 40), "float32"))
    [framed] = re.findall('srcdoc="([^"]*)"', explanation._repr_html_())
    assert html.unescape(framed) == explanation.html()
    assert "One call takes" not in framed


def test_a_declined_fusion_says_why():
    @atb.graph
    def both(x):
        y = atb.linear(x, WEIGHTS[0])
        return y, y + x

    assert "is needed elsewhere" in both.explain(X).html()


def test_names_stay_text():
    def double(x):
        return 2 * x

    double.__name__ = r'<script>"\N&lt;</script>'
    page = atb.graph(lambda named: atb.custom_op(double)(*named.values())).explain({"<img src=x>": X}).html()
    assert "<script" not in page
    assert "<img" not in page
    assert f">{double.__name__}<" in html.unescape(page[: page.index("</svg>")])


def test_timing_leaves_the_callers_tensors_alone_and_counts_only_the_keys_in_use(monkeypatch):
    @atb.graph
    def attend(q, k, v, keys, values, slots, table, lengths):
        return atb.paged_attention(q, *atb.reshape_and_cache(k, v, keys, values, slots), table, lengths)

    works, work_of = [], timing.work_of
    monkeypatch.setattr(timing, "work_of", lambda *args: works.append(work_of(*args)) or works[-1])
    caches = torch.zeros(50, 16, 2, 8), torch.zeros(50, 16, 2, 8)
    attend.explain(randn(1, 4, 8), randn(1, 2, 8), randn(1, 2, 8), *caches, ints([9]), ints([[0]]), ints([10])).html()
    assert not any(cache.any() for cache in caches)
    queries, keys = 4 * 8 * 4, 10 * 2 * 8 * 4
    assert works == [Work(2 * 64 + 4), Work(2 * queries + 2 * keys + 8, 4 * 10 * 4 * 8)]


def test_without_the_layout_library_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    explanation = layers.explain(X)
    with refused("`explain` extra"):
        explanation.html()
