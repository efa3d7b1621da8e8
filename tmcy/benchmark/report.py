"""From traces to figures, and from figures to a table and a chart."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tmcy.benchmark.load import Trace

Figures = dict[str, Any]

# The table's heading for each figure, and the decimals that it shows.
_COLUMNS = {
    "seconds": ("seconds", 3),
    "requests_per_second": ("req/s", 2),
    "tokens_per_second": ("tokens/s", 1),
    "first_p50": ("TTFT p50", 1),
    "first_p99": ("TTFT p99", 1),
    "per_token_p50": ("TPOT p50", 2),
    "per_token_p99": ("TPOT p99", 2),
    "gap_p99": ("ITL p99", 2),
    "cached_percent": ("cached %", 0),
    "failed": ("failed", 0),
}
LEGEND = "Milliseconds: TTFT to the first token, TPOT per later token, ITL between streamed pieces."


def figures_of(traces: Sequence[Trace]) -> Figures:
    """Throughput and latencies in milliseconds, of the requests that succeeded. What has no samples is left out."""
    good = [trace for trace in traces if trace.error is None and trace.pieces]
    figures: Figures = {"requests": len(traces), "failed": len(traces) - len(good)}
    if not good:
        return figures
    seconds = max(trace.pieces[-1] for trace in good) - min(trace.sent for trace in traces)
    prompt, output = sum(trace.prompt_tokens for trace in good), sum(trace.output_tokens for trace in good)
    figures |= {
        "seconds": round(seconds, 5),
        "prompt_tokens": prompt,
        "output_tokens": output,
        "cached_percent": round(100 * sum(trace.cached_tokens for trace in good) / prompt, 1),
        "requests_per_second": round(len(good) / seconds, 3),
        "tokens_per_second": round(output / seconds, 2),
    }
    samples = {
        "first": [trace.pieces[0] - trace.sent for trace in good],
        "per_token": [
            (trace.pieces[-1] - trace.pieces[0]) / (trace.output_tokens - trace.first_piece_tokens)
            for trace in good
            if len(trace.pieces) > 1 and trace.output_tokens > trace.first_piece_tokens
        ],
        "gap": [later - earlier for trace in good for earlier, later in pairwise(trace.pieces)],
        "answer": [trace.pieces[-1] - trace.sent for trace in good],
    }
    for name, values in samples.items():
        for rank in (50, 90, 99) if values else ():
            figures[f"{name}_p{rank}"] = round(1000 * float(np.percentile(values, rank)), 2)
    return figures


def table_heading() -> str:
    return _table_line("job", "load", [heading for heading, _ in _COLUMNS.values()])


def table_row(row: Figures) -> str:
    """`row` is figures, with their "job" and "load"."""
    cells = [f"{row[key]:,.{decimals}f}" if key in row else "-" for key, (_, decimals) in _COLUMNS.items()]
    return _table_line(row["job"], row["load"], cells)


def draw_chart(rows: Sequence[Figures], title: str, path: Path) -> None:
    """Throughput, TTFT and TPOT for each row. It needs matplotlib."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(5, 1.5 + 1.1 * len(rows)), 7), layout="constrained")
    throughput, first, per_token = figure.subplots(3, 1, sharex=True)
    places = np.arange(len(rows))
    throughput.bar_label(throughput.bar(places, [row.get("tokens_per_second", 0) for row in rows], 0.6), fmt="{:,.0f}")
    throughput.set(ylabel="output tokens a second", title=title)
    for axes, name, label in ((first, "first", "to the first token"), (per_token, "per_token", "per later token")):
        for shift, rank in ((-0.2, "p50"), (0.2, "p99")):
            bars = axes.bar(places + shift, [row.get(f"{name}_{rank}", np.nan) for row in rows], 0.4, label=rank)
            axes.bar_label(bars, fmt="{:,.1f}", fontsize=8)
        axes.set_ylabel(f"ms {label}")
    first.legend(frameon=False)
    per_token.set_xticks(places, [f"{row['job']}\n{row['load']}" for row in rows])
    for axes in (throughput, first, per_token):
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(y=0.15)
    figure.savefig(path)


def _table_line(job: str, load: str, cells: Sequence[str]) -> str:
    return f"{job:<8} {load:<13}" + "".join(f" {cell:>9}" for cell in cells)
