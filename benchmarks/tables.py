"""Generate a page of the manual from each file in benchmarks/results: `python -m benchmarks.tables`."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import report
from benchmarks.report import Row
from benchmarks.roofline import get_peak_rates

PAGE_DIRECTORY = Path(__file__).parents[1] / "docs" / "benchmarks"
_CATEGORY_TITLES = {
    "dense": "Dense attention",
    "variant": "Attention variants",
    "attention": "Attention",
    "decode": "Paged attention and MLA",
    "gemm": "Grouped GEMM",
    "fp8": "FP8 grouped GEMM",
    "moe": "MoE layer",
}


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))


def _format_row(row: Row) -> Iterator[str]:
    microseconds = row["results"]["jax_flash"]["us"]
    memory_microseconds = row["bytes"] / get_peak_rates(row["device"]).bytes_per_second * 1e6
    is_memory_bound = round(memory_microseconds, 1) >= row["roofline_us"]
    yield from (row["row"].split("/", 1)[1], row["shape"], f"{microseconds:,.0f}")
    if is_memory_bound:
        yield f"{row['bytes'] / microseconds / 1e6:.2f} TB/s"
    else:
        yield f"{row['flops'] / microseconds / 1e6:,.0f} TFLOP/s"
    yield f"{row['roofline_us'] / microseconds:.0%}"
    names, speedups = report.find_best_baselines(row), report.compute_speedups(row)
    for kind in report.BASELINE_KINDS:
        if kind not in speedups:
            yield ""
            continue
        result = row["results"][names[kind]]
        remark = (
            " (wrong result)" if result.get("wrong") else "" if "error" in result else " (easier problem)"
        )
        yield f"{speedups[kind]:.2f}x {names[kind].removeprefix('torch:')}{remark}"


def format_page(path: Path) -> str:
    rows = report.read_rows(path)
    speedups, rates = report.group_speedups(rows), get_peak_rates(rows[0]["device"])
    titles = {
        category: title for category, title in _CATEGORY_TITLES.items() if (category, "any") in speedups
    }
    baseline_columns = "Over the best JAX library", "Over the best of any kind"
    means = [
        [
            title,
            *(
                f"{statistics.geometric_mean(speedups[category, kind]):.2f}x"
                for kind in report.BASELINE_KINDS
            ),
        ]
        for category, title in {"all": "All rows", **titles}.items()
    ]
    baselines = sorted(
        {name for row in rows for name, x in row["results"].items() if "us" in x and report.is_baseline(name)}
    )
    sections = [
        f"# {rows[0]['device']}",
        f"`python -m benchmarks.tables` generates this page from `benchmarks/results/{path.name}`. See\n"
        f"[the method](index.md). The roofline is {rates.flops_per_second / 1e12:.0f} TFLOP/s, "
        f"twice that in FP8, or {rates.bytes_per_second / 1e12:.1f} TB/s.",
        _format_table(["Geometric mean", *baseline_columns], means),
        f"Baselines: {', '.join(f'`{name}`' for name in baselines)}.",
    ]
    for category, title in titles.items():
        header = ["Row", "Shape", "µs", "Throughput", "Of roofline", *baseline_columns]
        cells = [list(_format_row(row)) for row in rows if row["row"].startswith(f"{category}/")]
        sections += [f"## {title}", _format_table(header, cells)]
    return "\n\n".join(sections) + "\n"


def main() -> None:
    for path in report.RESULTS_DIRECTORY.glob("*.jsonl"):
        (PAGE_DIRECTORY / f"{path.stem}.md").write_text(format_page(path))


if __name__ == "__main__":
    main()
