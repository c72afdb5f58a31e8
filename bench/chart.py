"""Draws docs/performance.svg from the tables of networks in docs/performance.md. Needs Matplotlib."""

import re
from pathlib import Path

from matplotlib import pyplot

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
ROW = r"^\| (\w+) \| [\d.]+ \(([\d.]+)x\) \| \d+ \| [\d.]+ \(([\d.]+)x\) \|$"


def main() -> None:
    rows = sorted(re.findall(ROW, PAGE.read_text(), re.MULTILINE), key=lambda row: -float(row[1]) * float(row[2]))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    figure, axes = pyplot.subplots(figsize=(10, 4), layout="constrained")
    for column, (label, colour) in enumerate({"batch 1": "#9ecae1", "large batch": "#08519c"}.items()):
        places = [place + 0.4 * column - 0.2 for place in range(len(rows))]
        axes.bar(places, [float(row[1 + column]) - 1 for row in rows], 0.4, 1, color=colour, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yscale("log")
    ticks = [1, 1.5, 2, 3, 5, 7]
    axes.set_yticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.set_xticks(range(len(rows)), [name for name, *_ in rows], fontsize=8, rotation=45, ha="right")
    axes.set_ylabel("times the speed of torch.compile")
    axes.margins(x=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
