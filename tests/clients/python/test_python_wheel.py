"""What pip builds and installs, used outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from harness import BUILD, ROOT, need, random_rows, run
from harness.docs import doc_block
from harness.package import run_python

pytestmark = [pytest.mark.plain_build, pytest.mark.cpu_only]

QUICKLY = ["--no-index", "--no-build-isolation", "-Ccmake.build-type=None", "-Ccmake.define.MATMULD_CUDA=OFF"]


def succeed(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=170, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """Of a repository that holds this tree's source, committed or not."""
    pytest.importorskip("scikit_build_core")
    need("cc")
    folder = tmp_path_factory.mktemp("repository")
    for name in ("clients", "cmake", "daemon", "docs", "kernels", "proto"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("CMakeLists.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    git = [need("git"), "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "-m", "source"]):
        succeed(*git, *words, env={"HOME": str(folder)})
    return f"git+{folder.as_uri()}"


def make_environment(folder, wheel):
    """Gives the bin/ of a virtual environment that holds NumPy and the wheel."""
    succeed(sys.executable, "-m", "venv", "--without-pip", folder)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / path.name).symlink_to(path)
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", folder / "bin/python"]
    succeed(*pip, "install", "--no-index", "--no-compile", wheel)
    return folder / "bin"


@pytest.mark.skipif(not (BUILD / "CMakeCache.txt").exists(), reason="a bundle's host cannot build the daemon")
def test_the_wheel_holds_everything_for_a_first_search(git_url, tmp_path):
    pytest.importorskip("auditwheel")
    need("dpkg")
    succeed("bash", ROOT / "cmake/dev/wheel.sh", sys.executable, git_url, tmp_path, *QUICKLY)
    (wheel,) = tmp_path.glob("matmuld-*-manylinux*.whl")
    programs = make_environment(tmp_path / "venv", wheel)
    (package,) = tmp_path.glob("venv/lib/*/site-packages/matmuld")
    assert (package / "py.typed").exists()
    assert list(package.parent.glob("matmuld-*.dist-info/licenses/libmicrohttpd*"))
    libraries = [
        line.split() for line in succeed("ldd", package / "bin/matmuld").splitlines() if "=>" in line
    ]
    from_the_system = {name for name, _, path, *_ in libraries if not path.startswith(str(tmp_path))}
    assert from_the_system <= {"libc.so.6", "libm.so.6"}

    clean = {"cwd": tmp_path, "env": {"PATH": os.defpath}}
    example = doc_block("python.md", "python", "matmuld.start(")
    assert len(example.strip().replace("\n\n", "\n").splitlines()) <= 5
    assert succeed(programs / "python", "-c", example, **clean) == "[8 7]\n"
    (tmp_path / "tables").rename(tmp_path / "moved")
    reopen = f"""
import matmuld, subprocess
client = matmuld.start("moved")
print(len(client.table("items")), flush=True)
subprocess.run(["{programs}/matmulctl", "health", "--socket", client.socket])
"""
    assert succeed(programs / "python", "-c", reopen, **clean) == "3\nstatus: ready\n"


def test_without_the_daemons_libraries_pip_builds_a_client(git_url, start_daemon, tmp_path):
    pip = ["-m", "pip", "--disable-pip-version-check", "install", "--no-deps", "--no-compile", *QUICKLY]
    run_python(*pip, "--target", tmp_path, git_url, env={"PKG_CONFIG_LIBDIR": tmp_path}, timeout=170)
    assert not list(tmp_path.glob("**/bin/*"))
    daemon = start_daemon({"w": random_rows(3, 2)})
    program = "import matmuld; print(matmuld.__file__, matmuld.connect().gemm([0, 1]).shape); matmuld.start()"
    environment = {"PYTHONPATH": tmp_path, "MATMULD_SOCKET": daemon.socket, "PATH": tmp_path}
    result = run(sys.executable, "-c", program, env=environment)
    assert result.stdout == f"{tmp_path}/matmuld/__init__.py (3,)\n"
    assert "built without matmuld, and there is none on PATH" in result.stderr
