"""The daemon and matmulctl: those inside this package if it was built with them, else those on PATH."""

import importlib.util
import os
import shutil
import signal
import sys
from pathlib import Path

from matmuld._errors import StartError

_OWN = Path(__file__).with_name("bin")


def find_program(name: str) -> str:
    path = str(_OWN / name) if (_OWN / name).exists() else shutil.which(name)
    if path is None:
        raise StartError(
            f"this package was built without {name}, and there is none on PATH; install matmuld's wheel, "
            "or install the daemon's libraries and build the package again"
        )
    return path


def environment() -> dict[str, str]:
    """This process's, with the libraries of NVIDIA's wheels in reach."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = [f"{root}/cu13/lib" for root in (nvidia and nvidia.submodule_search_locations) or []]
    path = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))
    return {**os.environ, "LD_LIBRARY_PATH": path} if path else dict(os.environ)


def become(name: str) -> None:
    """Replaces this process with the program, passing on its arguments."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and so would the program
    os.execve(_OWN / name, [name, *sys.argv[1:]], environment())
