"""What `explain` returns: a plan told in text, which can also be had as a page."""

import html
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from atb_py.graphs.inspection.text import describe_plan
from atb_py.graphs.running.plan import Plan


class Explanation(str):
    _call: tuple[Plan, Sequence[Any]]

    def __new__(cls, plan: Plan, inputs: Sequence[Any]) -> Self:
        text = super().__new__(cls, describe_plan(plan))
        text._call = plan, inputs
        return text

    def html(self) -> str:
        """One self-contained page. If `explain` was given tensors, this runs the graph to time its launches."""
        from atb_py.graphs.inspection.page import render

        return render(*self._call)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes that page to a file."""
        Path(path).write_text(self.html(), "utf-8")

    def _repr_html_(self) -> str:
        """The frame keeps the notebook's styles and the page's apart."""
        return f'<iframe sandbox style="width:100%;height:720px;border:0" srcdoc="{html.escape(self.html())}"></iframe>'

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)
