"""The examples in the README and the manual."""

import re

from harness.machine import ROOT

DOCS = ROOT / "docs"


def doc_blocks(page, language):
    """The fenced blocks of a page, which is a name in docs/ or a whole path."""
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.S | re.M)


def doc_block(page, language, containing):
    return next(block for block in doc_blocks(page, language) if containing in block)
