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


@pytest.mark.parametrize(
    ("source", "kernel", "launched_bytes"),
    [("resident.cuh", "resident", 97 << 10), ("search/screen.cuh", "screen_8", 8 * 11_520)],
)
def test_a_kernel_fits_a_card_with_99_kib(tmp_path, source, kernel, launched_bytes):
    """Otherwise the backend would do without it there, and nothing but the speed would show that."""
    options = ["-std=c++17", "-arch=sm_89", "-cubin", "--resource-usage", f"--entries={kernel}", "-I", ROOT]
    command = [need("nvcc"), *options, "-x", "cu", ROOT / "kernels/cuda" / source, "-o", tmp_path / "cubin"]
    result = run(*command, timeout=100)
    assert result.returncode == 0, result.stderr
    (static_bytes,) = re.findall(r"(\d+) bytes smem", result.stderr)
    assert int(static_bytes) + launched_bytes <= 99 << 10
