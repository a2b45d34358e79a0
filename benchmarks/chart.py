"""Draws docs/speed.png from benchmarks/results/speed.json."""

import json
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

HERE = Path(__file__).parent

results = json.loads((HERE / "results/speed.json").read_text())["w64"]["contenders"]
del results["matrix limit"]
names = sorted(results, key=lambda name: median(results[name]["values"]))
figure = Figure(figsize=(7.5, 3.4), layout="constrained")
axes = figure.subplots()
for row, name in enumerate(names):
    values = [value / 1000 for value in results[name]["values"]]
    axes.barh(row, median(values), color="#2a6fbb" if name.startswith("Backstory") else "#a0a4a8")
    axes.plot([min(values), max(values)], [row, row], color="#222222", linewidth=1)
    axes.annotate(f"{median(values):.1f}", (max(values), row), (5, -3), textcoords="offset points")
axes.set_yticks(range(len(names)), names)
axes.set_xlabel("thousand env steps a second on W64 (median and range)")
axes.margins(x=0.08)
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(HERE.parent / "docs/speed.png", dpi=110)
