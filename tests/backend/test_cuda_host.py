"""The CUDA backend's host side, which needs the toolkit to build and no GPU to run."""

import pytest

from harness import BUILD, run

pytestmark = pytest.mark.plain_build


def test_sizing_pipeline_and_resident_posts():
    if not (BUILD / "lib/matmuld/cuda.so").exists():
        pytest.skip("this build has no CUDA module")
    result = run(BUILD / "tests/cuda_host", timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "[       OK ]" in result.stdout
