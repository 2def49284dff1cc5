"""Runs the Python in the README and the manual: a page's blocks in order, in one namespace and an empty folder.

A block with a title is a script for several processes, which tests/distributed or tests/vllm_live runs.
"""

import pytest

from pages import ROOT, blocks, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page))], ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page)


def test_a_failing_block_is_found_by_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text('```python\nx = 0\n```\n\n```python title="apart.py"\nx = 1\n```\n\n```python\n1 / x\n```\n')
    with pytest.raises(ZeroDivisionError) as caught:
        run(page)
    assert caught.traceback[-1].lineno + 1 == 10
