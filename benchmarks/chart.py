"""Draw a results file: `python -m benchmarks.chart results.jsonl chart.svg`. It needs the `charts` extra."""

import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from benchmarks.report import compute_speedups, read_rows

FASTER_COLOR, SLOWER_COLOR = "#2a7ab0", "#d1402f"


def draw_chart(results: Path | str, target: Path | str) -> None:
    rows = read_rows(results)
    figure = Figure(figsize=(8, 1.2 + 0.19 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for index, ratios in enumerate(map(compute_speedups, rows)):
        if ratio := ratios.get("JAX"):
            axes.barh(index, ratio - 1, left=1, color=FASTER_COLOR if ratio >= 1 else SLOWER_COLOR)
            axes.annotate(f"  {ratio:.2f}", (max(ratio, 1), index), va="center", size=7)
        if ratio := ratios.get("any"):
            axes.plot(ratio, index, "o", color="black" if ratio >= 1 else SLOWER_COLOR, markersize=3.5)
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks := [0.75, 1, 1.5, 2, 3, 4, 6, 8, 12], [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(rows)), [row["row"] for row in rows], size=8)
    axes.set(xlim=(0.7, 15), ylim=(len(rows), -1), title=f"Speedup of jax_flash on an {rows[0]['device']}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", alpha=0.3)
    legend = [
        Patch(color=FASTER_COLOR, label="Best JAX baseline"),
        Line2D(
            [], [], color="black", marker="o", markersize=3.5, linewidth=0, label="Best baseline of any kind"
        ),
        Patch(color=SLOWER_COLOR, label="jax_flash is slower"),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "jax_flash"}):
        figure.savefig(target, metadata={"Date": None})


if __name__ == "__main__":
    draw_chart(*sys.argv[1:])
