"""The CUDA backend's host side, which needs the toolkit to build and no GPU to run."""

import re

import pytest

from harness import BUILD, ROOT, need, run

pytestmark = pytest.mark.plain_build


def test_sizing_pipeline_and_resident_posts():
    if not (BUILD / "lib/matmuld/cuda.so").exists():
        pytest.skip("this build has no CUDA module")
    result = run(BUILD / "tests/cuda_host", timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "[       OK ]" in result.stdout


def test_the_resident_kernel_leaves_room_for_its_fifos_on_a_card_with_99_kib(tmp_path):
    """Otherwise it would never start there, and nothing but the speed would show it."""
    options = [
        "-std=c++17",
        "-arch=sm_89",
        "-cubin",
        "--resource-usage",
        "-I",
        ROOT,
        "-o",
        tmp_path / "cubin",
    ]
    result = run(need("nvcc"), *options, "-x", "cu", ROOT / "kernels/cuda/resident.cuh", timeout=300)
    assert result.returncode == 0, result.stderr
    assert int(re.search(r"(\d+) bytes smem", result.stderr)[1]) <= 2048
