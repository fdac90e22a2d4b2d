"""The Python package of the build under test."""

import os
import sys

import pytest

from harness.daemon import run
from harness.machine import BUILD, PYTHON_PACKAGES

ENVIRONMENT = {"PYTHONPATH": str(PYTHON_PACKAGES), "PATH": f"{BUILD / 'bin'}:{os.environ['PATH']}"}


def import_package():
    """Skips the calling module if the build has no package, as a sanitizer's has not."""
    if not (PYTHON_PACKAGES / "matmuld").exists():
        pytest.skip("this build has no Python package", allow_module_level=True)
    import matmuld

    return matmuld


def run_python(*arguments, env=None, **options):
    """The output of a Python program that finds the package and the daemon, and must succeed."""
    result = run(sys.executable, *arguments, env={**ENVIRONMENT, **(env or {})}, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
