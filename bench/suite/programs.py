"""Runs the programs that the suite measures with. None outlives the section that started it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("MATMULD_BUILD", ROOT / "build")).resolve()


class BenchError(Exception):
    """A section cannot go on."""


class Skipped(Exception):
    """A section does not apply here."""


def built(name: str) -> Path:
    return BUILD / "bin" / name


def script(name: str) -> list[object]:
    return [sys.executable, ROOT / "bench" / name]


def listed(values: tuple[object, ...] | list[Any]) -> str:
    return ",".join(map(str, values))


@contextlib.contextmanager
def started(*command: object, env: Mapping[str, str] | None = None) -> Iterator["subprocess.Popen[str]"]:
    """The program runs in a process group of its own, which is killed if it has not ended by itself."""
    with subprocess.Popen(
        [str(part) for part in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, **(env or {})},
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.returncode != 0:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def output_of(process: "subprocess.Popen[str]") -> str:
    output, errors = process.communicate()
    if process.returncode != 0:
        raise BenchError(f"{process.args!r} exited with {process.returncode}: {errors.strip()[-800:]}")
    return output


def run_json(*command: object, env: Mapping[str, str] | None = None) -> Any:
    with started(*command, env=env) as process:
        return json.loads(output_of(process))
