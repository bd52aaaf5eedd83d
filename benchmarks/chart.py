"""Draws docs/speed.svg from what `training.py --json` wrote: `python benchmarks/chart.py RESULTS.json`."""

import json
import sys
from pathlib import Path

from matplotlib import pyplot
from workloads import STANDARD

results = [each for each in json.loads(Path(sys.argv[1]).read_text()) if each["workload"] in STANDARD]
pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "distembed", "font.size": 10}
figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.3), sharey=True, layout="constrained")
for panel, part in zip(panels, ("forward", "step"), strict=True):
    for threads, shift, colour in ((1, -0.2, "#9ecae1"), (2, 0.2, "#3182bd")):
        ratios = [each[part][1] for each in results if each["threads"] == threads]
        label = f"{threads} thread{'s' * (threads > 1)}"
        bars = panel.barh([n + shift for n in range(len(ratios))], ratios, 0.38, color=colour, label=label)
        panel.bar_label(bars, fmt="%.2f×", padding=3, bbox={"color": "white", "pad": 0})
    panel.axvline(1, color="grey", linewidth=1, zorder=0)
    panel.set(title=f"{part.capitalize()}: speed over FBGEMM's", yticks=range(len(STANDARD)))
    panel.set_yticklabels(STANDARD)
    panel.margins(x=0.15)
    panel.spines[["top", "right"]].set_visible(False)
panels[0].invert_yaxis()
figure.legend(*panels[0].get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=2)
figure.savefig(sys.argv[2] if sys.argv[2:] else Path(__file__).parents[1] / "docs/speed.svg")
