"""A plan drops a kernel that has the wrong bits without a word, so this tries them all and hears of it."""

import subprocess

import pytest

from harness import BUILD

pytestmark = [pytest.mark.cuda_only, pytest.mark.plain_build]


def test_every_block_shape_has_the_reference_bits(backend):
    run = subprocess.run([BUILD / "tests/every_layout"], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    verdicts = run.stdout.splitlines()
    if verdicts == ["no warpgroup kernels"]:
        pytest.skip("needs an H100 or another sm_90a GPU")
    assert len(verdicts) > 5000
    assert [verdict for verdict in verdicts if not verdict.startswith("same: ")] == []
