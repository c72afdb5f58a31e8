"""Draws docs/performance.svg from the GPU table of docs/performance.md. Needs Matplotlib."""

import re
from pathlib import Path

import numpy as np
from matplotlib import pyplot

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def main() -> None:
    rows = re.findall(r"^\| (\w+) \| anybatch (\w+) \|(.*)", PAGE.read_text(), re.MULTILINE)
    ratios = np.array([re.findall(r"([\d.]+)x", cells) for *_, cells in rows], float)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": ""})
    figure, axes = pyplot.subplots(figsize=(10, 3.4), layout="constrained")
    places = np.arange(len(rows))
    for column, (batch, colour) in enumerate({1: "#9ecae1", 16: "#4292c6", 128: "#08519c"}.items()):
        axes.bar(places + 0.27 * (column - 1), ratios[:, column], 0.25, color=colour, label=f"batch {batch}")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(places, [f"{model}\n{precision}" for model, precision, _ in rows], fontsize=8)
    axes.set_ylabel("times the faster peer's speed")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
