"""The manual's snippets run, its links lead somewhere, and the quickstart says something sensible."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    for number, snippet in enumerate(snippets(page), 1):
        exec(compile(snippet, f"{page.name}, snippet {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_quickstart_labels_its_offers():
    printed = subprocess.check_output(
        [sys.executable, "-X", "utf8", ROOT / "examples" / "quickstart.py"], encoding="utf-8"
    )
    assert re.search(r"stainless steel 1\.7L .* Stainless steel electric kettle.* true", printed)
    assert re.search(r"garden hose.* false", printed)
