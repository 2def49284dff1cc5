"""The Python in the README and the manual."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


def blocks(page, title=None):
    """Those with this title, or without one. Each is padded with empty lines, so a traceback points into the page."""
    info = f'python title="{title}"' if title else "python"
    for token in MarkdownIt().parse(page.read_text("utf-8")):
        if token.type == "fence" and token.info == info:
            yield "\n" * (token.map[0] + 1) + token.content


def run(page):
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, page, "exec"), namespace)
