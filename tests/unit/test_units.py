"""Runs the cmocka programs of tests/unit/."""

import re

import pytest

from harness import BUILD, ROOT, run

PROGRAMS = sorted(source.stem for source in (ROOT / "tests" / "unit").glob("test_*.c"))


@pytest.mark.parametrize("program", PROGRAMS)
def test_unit_program(program, tmp_path, record_property):
    result = run(BUILD / "tests" / program, cwd=tmp_path, timeout=170)
    assert result.returncode == 0, result.stdout + result.stderr
    passed, skipped = (
        set(re.findall(rf"\[ +{word} \] (\S+)$", result.stdout, re.M)) for word in ("OK", "SKIPPED")
    )
    assert passed or skipped, "it ran no case"
    record_property("passed", len(passed))
    record_property("skipped", len(skipped))
