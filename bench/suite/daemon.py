"""A daemon for the suite to measure, with default options unless a section says otherwise."""

import contextlib
import ctypes
import json
import mmap
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from suite.programs import BenchError, built

Matrices = dict[str, dict[str, Any]]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port: int = placeholder.getsockname()[1]
    return port


class Daemon:
    def __init__(self, matrices: Matrices, options: dict[str, Any], log: Path) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="matmuld-bench-")
        self.folder = Path(self._folder.name)
        self.socket = self.folder / "socket"
        self._options = options
        self._command: list[str | Path] = [
            built("matmuld"),
            "--config",
            self._write_config(matrices),
            "--socket",
            self.socket,
        ]
        self._log = log
        self._start()

    def _start(self) -> None:
        self._started = time.monotonic()
        with self._log.open("a") as stream:
            self._process = subprocess.Popen(self._command, stdout=stream, stderr=stream)

    def restart(self) -> float:
        """Returns the seconds from the new start to readiness."""
        self._process.terminate()
        self._process.wait()
        self._start()
        return self.wait_ready()

    def _write_config(self, matrices: Matrices) -> Path:
        path = self.folder / "config.json"
        path.write_text(json.dumps({"state_dir": "state", **self._options, "matrices": matrices}))
        return path

    def wait_ready(self) -> float:
        """Returns the seconds from the start."""
        while self._process.poll() is None:
            with contextlib.suppress(OSError):
                if self.call("health")["status"] == "ready":
                    return time.monotonic() - self._started
            time.sleep(0.005)
        raise BenchError(f"matmuld exited with {self._process.returncode}: {self._log.read_text()[-800:]}")

    def connect(self) -> "socket.socket":
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.connect(str(self.socket))
        except OSError:
            connection.close()
            raise
        return connection

    def call(self, op: str) -> dict[str, Any]:
        with self.connect() as connection:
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

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self._process.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE

    def unbudgeted_bytes(self) -> int:
        """Resident memory that limits.memory_bytes does not cover."""
        return self.resident_bytes() - int(self.call("stats")["memory_bytes"])

    def reset_peak_bytes(self) -> None:
        """Where the kernel cannot, the peak stays that of the daemon's whole life."""
        with contextlib.suppress(OSError):
            Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")

    def peak_bytes(self) -> int:
        """The kernel's high-water mark of resident_bytes, which misses nothing and disturbs nothing."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    @contextlib.contextmanager
    def watch_memory(self) -> Iterator[list[int]]:
        """Gathers samples of resident_bytes for as long as the block runs."""
        seen, finished = [self.resident_bytes()], threading.Event()

        def watch() -> None:
            while not finished.wait(0.005):
                seen.append(self.resident_bytes())

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            yield seen
        finally:
            finished.set()
            thread.join()

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(3)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._folder.cleanup()
