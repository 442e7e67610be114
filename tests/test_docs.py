"""The manual has no dead link, and names all of the API."""

import json
import re
from pathlib import Path

import pytest

import fastai_ckpt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
            ]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_manual_is_short_and_its_guides_show_only_what_a_user_would_type():
    manual = "\n".join(page.read_text("utf-8") for page in PAGES if page.name != "api.md")
    assert len([word for word in manual.split() if re.search(r"\w", word)]) <= 10_000
    assert not re.search(r"^assert |set_seed|IPython", manual, re.MULTILINE)


def test_the_reference_names_every_export():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [
        name for name in fastai_ckpt.__all__ if not re.search(f"(### |`){name}\\b", reference)
    ] == []


@pytest.mark.parametrize("guide", sorted(ROOT.glob("nbs/guide/*.ipynb")), ids=lambda p: p.stem)
def test_a_page_has_the_prose_of_the_notebook_that_it_is_made_from(guide):
    page = ROOT / "docs" / f"{guide.stem.split('_', 1)[1].replace('_', '-')}.md"
    cells = json.loads(guide.read_text("utf-8"))["cells"]
    prose = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown"]
    assert [text for text in prose if f"{text}\n" not in page.read_text("utf-8")] == []
