"""Whatever the README and the manual point to is there."""

import re

import pytest

from harness import ROOT
from harness.docs import DOCS

pytestmark = pytest.mark.plain_build

README = ROOT / "README.md"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
FOLDERS = "bench|clients|cmake|config|daemon|docs|kernels|proto|systemd|tests"


def prose(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.S | re.M)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_pointers(page, text):
    for link in re.findall(r"\]\((?!https://)([^)\s]+)\)", prose(text)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link
    for path in re.findall(rf"`((?:{FOLDERS})/[\w./@-]*)`", text):
        if not (ROOT / path).exists():
            yield path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    assert list(broken_pointers(page, page.read_text())) == []


def test_broken_ones_are_caught():
    text = "[a](cli.md#bench) [b](cli.md#gem) [c](gone.md) [d](#gone) `proto/ring.h` `proto/gone.h`"
    assert list(broken_pointers(DOCS / "ring.md", text)) == ["cli.md#gem", "gone.md", "#gone", "proto/gone.h"]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README.read_text()] == []
