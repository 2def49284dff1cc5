"""Draws the ratios of `atb bench ... --json` runs: python benchmarks/chart.py OUT.svg RUN.json...

Needs matplotlib.
"""

import json
import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

ENGINE = re.compile(r"[^ ,]+( [A-Z]\w+)*")  # without its setting

rows = [row for path in sys.argv[2:] for row in json.loads(Path(path).read_text())["rows"] if row["ratio"]]
ratios = [row["ratio"] for row in rows]

plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
figure, axes = plt.subplots(figsize=(8, 0.26 * len(rows) + 0.8), layout="constrained")
labels = [f"{row['name']}  ({ENGINE.match(row['peer'])[0]})" for row in rows]
colours = ["#2a7ab0" if ratio >= 1 else "#c4453c" for ratio in ratios]
bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color=colours)
axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3)
axes.axvline(1, color="black", linewidth=0.8)
axes.set(xscale="log", xlim=(min(*ratios, 1) / 1.5, max(ratios) * 1.5), xlabel="speed against the peer's best setting")
axes.set_xticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(sys.argv[1], metadata={"Date": None})
