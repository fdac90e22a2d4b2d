"""Runs each fuzzer: for a fixed number of seeded inputs, or for $MATMULD_FUZZ_SECONDS.

Only the fuzzing build has these programs, so `./dev` names this file and pytest does not find it unasked.
"""

import os
from pathlib import Path

import pytest

from harness import BUILD, run

HERE = Path(__file__).parent
NAMES = sorted(source.stem.removeprefix("fuzz_") for source in HERE.glob("fuzz_*.c"))


@pytest.mark.parametrize("name", NAMES)
def test_fuzzer_finds_nothing(name, tmp_path):
    if seconds := os.environ.get("MATMULD_FUZZ_SECONDS"):
        corpus, limits = BUILD / "corpus" / name, [f"-max_total_time={seconds}"]
        corpus.mkdir(parents=True, exist_ok=True)
    else:
        corpus, limits = tmp_path, ["-seed=1", "-runs=100000", "-max_total_time=3"]
    seeds = [folder for folder in [HERE / "seeds" / name] if folder.exists()]
    words = [f"-dict={file}" for file in [HERE / f"{name}.dict"] if file.exists()]
    program = BUILD / "tests" / f"fuzz_{name}"
    flags = [*limits, *words, "-timeout=30", "-verbosity=0", f"-artifact_prefix={BUILD}/{name}-"]
    result = run(program, *flags, corpus, *seeds, cwd=tmp_path, timeout=None)
    assert result.returncode == 0, result.stderr
