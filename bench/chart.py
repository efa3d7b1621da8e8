"""Draws bench.run's results beside the peers: each job's speed relative to the faster peer.

python -m bench.chart [--results FOLDER] [--out docs/speed.svg]
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.suite import DENSE_SHAPES, HERE
from tmcy.benchmark.workloads import read_workloads

_ENGINES = [("seconds", "tmcy", "#0b6bcb"), ("turbomind", "TurboMind", "#7d8590"), ("vllm", "vLLM", "#c4c9d0")]
_BAR = 0.27


def _draw_shape(axes: Axes, shape: str, figures: dict[str, Any]) -> None:
    cells = {job: figures[job] for job in read_workloads() if "turbomind" in figures.get(job, {})}
    for place, (key, label, colour) in enumerate(_ENGINES):
        speeds = [min(cell["turbomind"], cell["vllm"]) / cell[key] for cell in cells.values()]
        bars = axes.bar([i + (place - 1) * _BAR for i in range(len(cells))], speeds, _BAR, label=label, color=colour)
        if label == "tmcy":
            axes.bar_label(bars, fmt="%.2f×", fontsize=8, color=colour, padding=2)
    axes.axhline(1, color="#444444", linewidth=0.6, zorder=0)
    axes.set_xticks(range(len(cells)), list(cells))
    axes.set_title(shape, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=HERE / "results")
    parser.add_argument("--out", type=Path, default=HERE.parent / "docs" / "speed.svg")
    arguments = parser.parse_args(argv)
    paths = [arguments.results / f"{shape}.json" for shape in DENSE_SHAPES]
    results = {path.stem: json.loads(path.read_text()) for path in paths if path.exists()}
    if not results:
        parser.error(f"{arguments.results} holds no results; run `python -m bench.run` first")

    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "tmcy"})
    figure = Figure(figsize=(1 + 3.2 * len(results), 3.2), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (shape, result) in zip(panels, results.items(), strict=True):
        _draw_shape(axes, shape, result["figures"])
    panels[0].set_ylabel("speed, with the faster peer as 1")
    panels[-1].legend(frameon=False, ncols=3, loc="upper right", columnspacing=1, handlelength=1)
    panels[0].margins(y=0.2)
    cards = ", ".join(sorted({result["card"] for result in results.values()}))
    figure.supxlabel(f"tmcy on {cards}; the peers as recorded on an H100 80GB HBM3. Higher is better.", fontsize=8)
    figure.savefig(arguments.out, metadata={"Date": None})
    print(arguments.out)


if __name__ == "__main__":
    main()
