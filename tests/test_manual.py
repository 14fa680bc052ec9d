"""The code in the README, the docs and the examples runs, and leaves what it says it does."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    plt.switch_backend("agg")
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs_and_prints_no_nan(page, capsys):
    exec(compile("\n".join(BLOCK.findall(page.read_text("utf-8"))), str(page), "exec"), {"__name__": "page"})
    assert not re.search(r"\bnan\b", capsys.readouterr().out, re.IGNORECASE)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda example: example.name)
def test_example_runs_and_saves_its_pictures(example, tmp_path, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out
    assert {path.name for path in tmp_path.glob("*.png")} == set(re.findall(r"[\w-]+\.png", example.read_text("utf-8")))


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
