"""A plan drops a kernel that has the wrong bits without a word, so this tries them all and hears of it."""

import subprocess

import pytest

from harness import BUILD

pytestmark = [pytest.mark.cuda_only, pytest.mark.plain_build]


def test_every_block_shape_has_the_reference_bits(backend):
    run = subprocess.run([BUILD / "tests/every_layout"], capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    verdicts = run.stdout.splitlines()
    if not verdicts:
        pytest.skip("needs a GPU with the tensor memory accelerator, sm_90 or later")
    assert [verdict for verdict in verdicts if not verdict.startswith("same: ")] == []
