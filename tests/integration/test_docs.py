"""Check the manual against the command-line options, the exported API and its own links."""

import re
from pathlib import Path

import pytest

import skinseg
from scripts.docs.command_reference import render_reference

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not (ROOT / "docs").is_dir(), reason="the docs directory is missing")


def find_options(text):
    return set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE))


def find_links(page):
    """Return the (relative path, anchor) of each local link in page."""
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))


def find_anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_command_reference_lists_all_options():
    documented_options = find_options((ROOT / "docs/commands.md").read_text("utf-8"))
    assert documented_options == find_options(render_reference()) > {"--faces"}


def test_api_reference_lists_all_exports():
    text = (ROOT / "docs/python-api.md").read_text("utf-8")
    exports = {name for name in skinseg.__all__ if not name.startswith("_")}
    assert "load_model" in exports
    assert exports <= set(re.findall(r"`(?:skinseg\.)?(\w+)", text))


def test_readme_links_all_pages():
    linked_paths = {ROOT / path for path, _ in find_links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) <= linked_paths


def test_local_links_resolve():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(page, *link) for page in pages for link in find_links(page)]
    assert len(links) > 40
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists(), (page.name, path)
        if anchor:
            assert anchor in find_anchors(target), (page.name, anchor)
