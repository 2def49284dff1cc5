"""Times the example of docs/your-model.md against eager torch: `python benchmarks/your_model.py`."""

import re
from functools import partial
from pathlib import Path

import torch

from atb_py.bench.timing import interleave, paired, repeating

PAGE = Path(__file__).parents[1] / "docs/your-model.md"
SIZES = [(1, 1), (1, 16), (8, 128)]  # sequences and tokens
ROUNDS = 11


def contenders():
    """The page's own code makes them, and needs to run no further than that."""
    names = {}
    for block in re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.DOTALL | re.MULTILINE):
        if "small" not in names:
            exec(block, names)
    return {name: names[name] for name in ("model", "fast", "small")}


@torch.inference_mode()
def report(functions, batch, tokens):
    x = torch.randn(batch, tokens, 256)
    figures = interleave({name: repeating(partial(function, x)) for name, function in functions.items()}, ROUNDS)
    for name, figure in figures.items():
        gain = paired(figures["model"], figure)
        print(f"{batch} x {tokens}, {name}: {figure.median * 1e3:.2f} ms, {gain.median:.2f}x ±{gain.spread / 2:.0%}")


if __name__ == "__main__":
    functions = contenders()
    for size in SIZES:
        report(functions, *size)
