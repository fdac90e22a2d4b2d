"""A private daemon, for notebooks and tests."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from matmuld._arrays import BF16, is_tensor, to_rows
from matmuld._client import Client, connect
from matmuld._errors import ConnectionLostError, StartError

_STOP_S = 15
_SOCKET_PATH_BYTES_MAX = 100

# Our end of the daemon's standard input closes however this process ends. The shell beside the daemon then
# removes the folder, $0, and stops the process group, which holds just the two of them.
_WATCHER = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0"; kill 0) & exec "$@" 3<&-'


class _Folder:
    """Where the daemon's config, weights, socket, state and log are."""

    def __init__(self) -> None:
        too_deep = len(os.fsencode(tempfile.gettempdir())) + 30 > _SOCKET_PATH_BYTES_MAX
        self.path = Path(tempfile.mkdtemp(prefix="matmuld-", dir="/tmp" if too_deep else None)).absolute()
        self.socket = self.path / "socket"
        self.config = self.path / "matmuld.json"
        self.log = self.path / "log"
        self._files = 0

    def save(self, values: Any) -> tuple[str, int]:
        """Rounds nothing, so that the daemon can check what is lost. .npy has no name for bfloat16."""
        array, code = to_rows(values.cpu() if is_tensor(values) else values)
        self._files += 1
        path = self.path / f"{self._files}.npy"
        np.save(path, (array.astype(np.uint32) << 16).view(np.float32) if code == BF16 else array)
        return str(path), code

    def entry(self, source: Any) -> dict[str, Any]:
        if isinstance(source, Mapping):
            entry = dict(source)
        else:
            entry = {"file" if isinstance(source, str | os.PathLike) else "weights": source}
        if "weights" in entry:
            entry["file"], code = self.save(entry.pop("weights"))
            entry = {"writable": True, **({"dtype": "bf16"} if code == BF16 else {}), **entry}
        if "vectors" in entry:
            entry["vectors"] = {
                name: _absolute(vector) if isinstance(vector, Mapping) else {"file": self.save(vector)[0]}
                for name, vector in entry["vectors"].items()
            }
        return _absolute(entry)


def _absolute(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: os.path.abspath(value) if key in ("file", "epilogue_ir") else value
        for key, value in entry.items()
    }


def _command(program: str, folder: _Folder, backend: str, options: Mapping[str, Any]) -> list[str]:
    command = [program, "--config", str(folder.config), "--socket", str(folder.socket), "--backend", backend]
    for key, value in options.items():
        command += ["--set", f"{key}={json.dumps(value) if isinstance(value, bool) else value}"]
    return command


def _is_ready(socket: Path) -> bool:
    try:
        with connect(socket, reconnect=0) as client:
            return client.health() == "ready"
    except ConnectionLostError:
        return False


def _stop(daemon: subprocess.Popen[bytes]) -> None:
    try:
        daemon.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            daemon.wait(_STOP_S)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(daemon.pid, signal.SIGKILL)  # the watcher has kept the group's id from being reused
        daemon.wait()


@contextlib.contextmanager
def serve(
    matrices: Mapping[str, Any],
    *,
    backend: Literal["cuda", "cpu"] = "cuda",
    options: Mapping[str, Any] | None = None,
) -> Iterator[Client]:
    """Runs `matmuld` from PATH until the block or this process ends, and gives a client of it.

    Each matrix is an array or tensor of shape (N, K), a file's path, or an entry as in the config file. An
    entry may hold arrays: under "weights" in place of "file", and in its "vectors". Matrices made from arrays
    are writable. `options` are the daemon's, as for `--set`.
    """
    program = shutil.which("matmuld")
    if program is None:
        raise StartError("there is no matmuld on PATH; install the daemon, or add its build/bin to PATH")
    owner = os.getpid()
    folder = _Folder()
    daemon = None
    try:
        entries = {name: folder.entry(source) for name, source in matrices.items()}
        folder.config.write_text(json.dumps({"state_dir": "state", "matrices": entries}))
        own_service = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "LISTEN_FDS", "JOURNAL_STREAM")
        with folder.log.open("wb") as log:
            daemon = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHER, folder.path, *_command(program, folder, backend, options or {})],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={name: value for name, value in os.environ.items() if name not in own_service},
                start_new_session=True,  # so that Ctrl-C interrupts a call, not the daemon
            )
        while not _is_ready(folder.socket):
            if daemon.poll() is not None:
                said = folder.log.read_text(errors="replace").strip()
                raise StartError(f"matmuld exited with status {daemon.returncode}:\n{said}")
            time.sleep(0.005)
        with connect(folder.socket, reconnect=0) as client:
            yield client
    finally:
        if os.getpid() == owner:
            if daemon is not None:
                with daemon:
                    _stop(daemon)
            shutil.rmtree(folder.path, ignore_errors=True)
