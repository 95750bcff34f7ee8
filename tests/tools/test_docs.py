"""Every Python example in the manual runs. Those of one page share their variables."""

import re
from pathlib import Path

import pytest

from benchmarks import report, tables

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.S)


@pytest.mark.no_buffer_poisoning
@pytest.mark.parametrize("page", [x for x in PAGES if EXAMPLE.search(x.read_text())], ids=lambda x: x.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(EXAMPLE.findall(page.read_text())), str(page), "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_doc_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / (path or page.name)).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


@pytest.mark.parametrize("path", sorted(report.RESULTS_DIRECTORY.glob("*.jsonl")), ids=lambda x: x.stem)
def test_benchmark_page_matches_results(path):
    assert (tables.PAGE_DIRECTORY / f"{path.stem}.md").read_text() == tables.format_page(path)
