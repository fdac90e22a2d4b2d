"""Tables below the backend seam, against scoring every row. search_check.c holds the cases."""

import json
import os
import subprocess

import pytest

from harness import BUILD


def check(backend, isa, case=""):
    # A GPU scores small tables without the screen.
    scale = os.environ.get("MATMULD_SEARCH_SCALE", "20" if backend == "cuda" else "1")
    run = subprocess.run(
        [BUILD / "tests/search_check", backend, isa, scale, case], capture_output=True, text=True
    )
    if "which this processor cannot run" in run.stderr:
        pytest.skip(f"needs a processor with {isa}")
    verdicts = run.stdout.splitlines()
    assert [verdict for verdict in verdicts if not verdict.startswith("same: ")] == []
    assert run.returncode == 0 and verdicts, run.stderr


@pytest.mark.plain_build
@pytest.mark.parametrize("case", ["changes", "drift", "batches", "limits"])
def test_searches_give_the_ids_and_bits_of_scoring_every_row(backend, case):
    check(backend, "auto", case)


@pytest.mark.plain_build
@pytest.mark.parametrize("isa", ["avx2", "portable"])
def test_every_instruction_set_gives_the_same(isa):
    check("cpu", isa, "changes")


def test_threads_share_writes_and_searches():
    check("cpu", "portable", "drift offset")
    check("cpu", "auto", "changes clustered")


@pytest.mark.plain_build
@pytest.mark.parametrize(
    ("term", "cases"),
    [
        ("row", ["aligned dot", "aligned cosine", "aligned l2"]),
        ("query", ["aligned dot", "aligned cosine", "aligned l2"]),
        ("rounding", ["opposites dot", "opposites cosine", "extremes l2"]),
        ("all", ["duplicates dot", "near-ties l2", "spike cosine", "decades dot", "offset l2"]),
    ],
)
def test_a_bound_that_is_too_tight_is_noticed(term, cases):
    for case in cases:
        command = [BUILD / "tests/search_check_tight", "cpu", "auto", "1", case]
        run = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "TIGHTEN": term})
        assert "unlike: " in run.stdout and run.returncode == 1, case


@pytest.mark.plain_build
def test_the_benchmarks_near_ties_defeat_the_screen():
    command = [BUILD / "bin/search_time", "cpu", "1", "near-ties", "20000", "128", "f16", "dot", "1,10"]
    assert json.loads(subprocess.check_output(command))["scored"] > 19_000
