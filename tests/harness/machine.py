"""Where the build under test is, and what this machine can run."""

import ctypes
import functools
import os
import shutil
import socket
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("MATMULD_BUILD", ROOT / "build")).resolve()
MATMULD = BUILD / "bin" / "matmuld"
MATMULCTL = BUILD / "bin" / "matmulctl"
PYTHON_PACKAGES = BUILD / "lib" / "python"

# Far above any real wait, so that a loaded machine or a sanitizer never reaches it.
PATIENCE_S = float(os.environ.get("MATMULD_TEST_PATIENCE_S", "60"))


def _sanitizer():
    """The build's -fsanitize= value, or "" for a plain one."""
    cache = BUILD / "CMakeCache.txt"
    for line in cache.read_text().splitlines() if cache.exists() else []:
        if line.startswith("MATMULD_SANITIZE:"):
            return line.partition("=")[2]
    return ""


SANITIZER = _sanitizer()


@functools.cache
def has_gpu():
    """Asks NVML, which unlike CUDA leaves this process free to fork."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    count = ctypes.c_uint(0)
    if nvml.nvmlInit_v2() != 0:
        return False
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    nvml.nvmlShutdown()
    return count.value > 0


def why_no_cuda():
    """The reason that the CUDA backend cannot be tested here, or None."""
    if not has_gpu():
        return "no NVIDIA GPU on this machine"
    if not (BUILD / "lib" / "matmuld" / "cuda.so").exists():
        return "this build has no CUDA module"
    return None


def need(program):
    """The path of a program; skips the test if it is not installed."""
    path = shutil.which(program, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin")
    if path is None:
        pytest.skip(f"{program} is not installed")
    return path


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, what="the condition", timeout_s=PATIENCE_S):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.005)
    return value
