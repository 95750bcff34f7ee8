"""Print a results file: `python -m benchmarks.report results.jsonl`."""

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]

RESULTS_DIRECTORY = Path(__file__).with_name("results")
BASELINE_KINDS = "JAX", "any"


def read_rows(path: Path | str) -> list[Row]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def is_baseline(name: str) -> bool:
    return not name.startswith(("jax_flash", "limit:"))


def add_recorded_baselines(rows: Sequence[Row]) -> None:
    """Fill in the baselines that did not run with the times recorded on the same model of GPU."""
    recorded_rows = [row for path in sorted(RESULTS_DIRECTORY.glob("*.jsonl")) for row in read_rows(path)]
    recorded = {(row["row"], row["device"]): row["results"] for row in recorded_rows}
    for row in rows:
        for name, result in recorded.get((row["row"], row["device"]), {}).items():
            if "us" in result and is_baseline(name):
                row["results"].setdefault(name, result | {"recorded": True})


def find_best_baselines(row: Row) -> dict[str, str]:
    """Return the name of the fastest baseline for each of BASELINE_KINDS that has one."""
    times = {
        name: result["us"] for name, result in row["results"].items() if "us" in result and is_baseline(name)
    }
    names = {"JAX": [name for name in times if not name.startswith("torch:")], "any": list(times)}
    return {kind: min(names[kind], key=times.__getitem__) for kind in BASELINE_KINDS if names[kind]}


def is_correct(row: Row) -> bool:
    return not row["results"].get("jax_flash", {}).get("wrong", True)


def compute_speedups(row: Row) -> dict[str, float]:
    """Return the time of each best baseline over that of jax_flash. A wrong result has no speedups."""
    results, names = row["results"], find_best_baselines(row) if is_correct(row) else {}
    return {kind: results[name]["us"] / results["jax_flash"]["us"] for kind, name in names.items()}


def group_speedups(rows: Sequence[Row]) -> dict[tuple[str, str], list[float]]:
    """Return the speedups by (category, baseline kind). A row's category is the first part of its name."""
    groups = defaultdict(list)
    for row in rows:
        for kind, speedup in compute_speedups(row).items():
            for category in "all", row["row"].split("/")[0]:
                groups[category, kind].append(speedup)
    return groups


def format_time(result: dict[str, Any]) -> str:
    prefix, suffix = "" if "error" in result else "~", "*" if "recorded" in result else ""
    if result.get("wrong"):
        suffix += f" WRONG({result['error']:.2g}, worst row {result['row_error']:.2g})"
    return f"{prefix}{result['us']:.0f}{suffix}"


def print_report(path: Path | str) -> bool:
    """Print the rows and their geometric means. Return whether jax_flash is correct on every row."""
    rows, failures = read_rows(path), defaultdict(list)
    add_recorded_baselines(rows)
    print(
        *{row["device"] for row in rows},
        "| microseconds; ~ solved an easier problem; * recorded, not from this run",
    )
    for row in rows:
        timed = sorted((r["us"], name, r) for name, r in row["results"].items() if "us" in r)
        cells = [
            f"{name} {format_time(result)}"
            for rank, (_, name, result) in enumerate(timed)
            if rank < 3 or name.startswith("jax_flash")
        ]
        speedups = "".join(f" {kind} {speedup:.2f}x" for kind, speedup in compute_speedups(row).items())
        print(f"{row['row']:28} roofline {row['roofline_us']:.0f}{speedups} | {', '.join(cells)}")
        for name, result in row["results"].items():
            if "failed" in result:
                failures[name, result["failed"]].append(row["row"])
    if invalid := [row["row"] for row in rows if not is_correct(row)]:
        print(f"No means: jax_flash is wrong or absent on {len(invalid)} rows, first {invalid[0]}")
    else:
        for (category, kind), values in sorted(group_speedups(rows).items()):
            mean = statistics.geometric_mean(values)
            print(
                f"{category}, {len(values)} rows, best {kind} baseline: {mean:.2f}x, worst {min(values):.2f}x"
            )
    for (name, reason), row_names in failures.items():
        print(f"{name} failed on {row_names[0]}, {len(row_names)} in all: {reason}")
    return not invalid


if __name__ == "__main__":
    print_report(sys.argv[1])
