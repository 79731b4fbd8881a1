"""The manual's code runs as written, its links lead somewhere, and its reference is current."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/large.md", "docs/sparse-search.md"])
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert any("assert" in block for block in blocks)
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {})


def test_links_lead_to_files():
    links = [(page, to) for page in PAGES for to in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text(encoding="utf-8"))]
    assert links and [(page.name, to) for page, to in links if not (page.parent / to).exists()] == []


def test_the_reference_is_current():
    made = runpy.run_path(str(ROOT / "docs/make_api.py"))
    assert made["PAGE"].read_text(encoding="utf-8") == made["page"](), "run python docs/make_api.py"
