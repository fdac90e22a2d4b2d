"""A daemon for the suite to measure, with default options unless a section says otherwise."""

import contextlib
import ctypes
import json
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from suite.programs import BenchError, built

Matrices = dict[str, dict[str, Any]]


class Daemon:
    def __init__(self, matrices: Matrices, options: dict[str, Any], log: Path) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="matmuld-bench-")
        self.folder = Path(self._folder.name)
        self.socket = self.folder / "socket"
        self._options = options
        config = self._write_config(matrices)
        self._log = log
        self._started = time.monotonic()
        with log.open("a") as stream:
            self._process = subprocess.Popen(
                [built("matmuld"), "--config", config, "--socket", self.socket], stdout=stream, stderr=stream
            )

    def _write_config(self, matrices: Matrices) -> Path:
        path = self.folder / "config.json"
        path.write_text(json.dumps({**self._options, "matrices": matrices}))
        return path

    def wait_ready(self) -> float:
        """Returns the seconds from the start."""
        while self._process.poll() is None:
            with contextlib.suppress(OSError):
                if self.call("health")["status"] == "ready":
                    return time.monotonic() - self._started
            time.sleep(0.005)
        raise BenchError(f"matmuld exited with {self._process.returncode}: {self._log.read_text()[-800:]}")

    def call(self, op: str) -> dict[str, Any]:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(self.socket))
            connection.sendall(json.dumps({"op": op}).encode() + b"\n")
            with connection.makefile("rb") as stream:
                line = stream.readline()
        if not line:
            raise ConnectionError(f"matmuld closed the connection without answering {op}")
        reply: dict[str, Any] = json.loads(line)
        if not reply["ok"]:
            raise BenchError(f"{op}: {reply['error']['message']}")
        return reply

    def reload(self, matrices: Matrices) -> float:
        """Returns the seconds that it took."""
        self._write_config(matrices)
        start = time.monotonic()
        self.call("reload")
        return time.monotonic() - start

    def cpu_seconds(self) -> float:
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(self._process.pid, ctypes.byref(clock)) != 0:
            raise BenchError("cannot read matmuld's CPU time")
        return time.clock_gettime(clock.value)

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(3)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._folder.cleanup()
