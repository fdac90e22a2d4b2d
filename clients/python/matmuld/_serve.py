"""A private daemon, which ends with the process that started it."""

import atexit
import contextlib
import fcntl
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from matmuld._arrays import BF16
from matmuld._client import Client
from matmuld._errors import StartError
from matmuld._pool import SPIN_US, Settings
from matmuld._programs import environment, find_program
from matmuld._put import host_rows, widened

Backend: TypeAlias = Literal["auto", "cuda", "cpu"]

_STOP_S = 15
_LOCK_WAIT_S = 5  # for the daemon of a process that has just been killed
_SOCKET_PATH_BYTES_MAX = 100
_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's
_OF_A_SERVICE = ("WATCHDOG_USEC", "LISTEN_FDS", "JOURNAL_STREAM")

# Our end of the daemon's standard input closes however this process ends. The shell beside the daemon then
# removes the folder, $0, and stops the process group, which holds just the two of them.
_WATCHER = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0"; kill 0) & exec "$@" 3<&-'


class _Scratch:
    """The temporary folder with the daemon's config, weights, socket and log."""

    def __init__(self, socket_path: str | os.PathLike[str] | None) -> None:
        too_deep = len(os.fsencode(tempfile.gettempdir())) + 30 > _SOCKET_PATH_BYTES_MAX
        self.path = Path(tempfile.mkdtemp(prefix="matmuld-", dir="/tmp" if too_deep else None)).absolute()
        self.socket = Path(socket_path or self.path / "socket").absolute()
        self.notices = self.path / "notify"
        self.config = self.path / "matmuld.json"
        self.log = self.path / "log"
        self._files = 0

    def save(self, values: Any) -> tuple[str, int]:
        """Rounds nothing, so that the daemon can check what is lost. .npy has no name for bfloat16."""
        array, code = host_rows(values)
        self._files += 1
        path = self.path / f"{self._files}.npy"
        np.save(path, widened(array, code))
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


def _command(scratch: _Scratch, backend: str, options: Mapping[str, Any]) -> list[str]:
    command = [find_program("matmuld"), "--config", str(scratch.config)]
    for key, value in {"backend": backend, **options, "socket": scratch.socket}.items():
        command += ["--set", f"{key}={json.dumps(value) if isinstance(value, bool) else value}"]
    return command


def _stop(daemon: subprocess.Popen[bytes]) -> None:
    with daemon:
        try:
            daemon.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                daemon.wait(_STOP_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(daemon.pid, signal.SIGKILL)  # the watcher has kept the group's id from being reused


@contextlib.contextmanager
def locked(folder: Path, wait_s: float) -> Iterator[int]:
    """A descriptor that holds the folder's lock, for the daemon to inherit."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    opened = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    descriptor = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, 4)  # the watcher overwrites 3
    os.close(opened)
    try:
        deadline = time.monotonic() + wait_s
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise StartError(
                    f"another process has a daemon on {folder}; stop it, or connect to its client.socket"
                )
            time.sleep(0.02)
        yield descriptor
    finally:
        os.close(descriptor)


def _wait_until_ready(daemon: subprocess.Popen[bytes], notices: socket.socket, log: Path) -> None:
    notices.settimeout(0.02)
    while daemon.poll() is None:
        with contextlib.suppress(TimeoutError):
            if b"READY=1" in notices.recv(4096).splitlines():
                return
    said = log.read_text(errors="replace").strip()
    raise StartError(f"matmuld exited with status {daemon.returncode}:\n{said}")


def _launch(scratch: _Scratch, folder: Path, command: list[str]) -> subprocess.Popen[bytes]:
    """Gives a daemon that has said that it is ready, as it would to systemd.

    An answer on its socket would not prove that, since another daemon may have taken the path.
    """
    with (
        locked(folder, _LOCK_WAIT_S) as lock,
        scratch.log.open("wb") as log,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notices,
    ):
        notices.bind(str(scratch.notices))
        inherited = {name: value for name, value in environment().items() if name not in _OF_A_SERVICE}
        daemon = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHER, scratch.path, *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[lock],
            env={**inherited, "NOTIFY_SOCKET": str(scratch.notices)},
            start_new_session=True,  # so that Ctrl-C interrupts a call, not the daemon
        )
        try:
            _wait_until_ready(daemon, notices, scratch.log)
        except BaseException:
            _stop(daemon)
            raise
        finally:
            scratch.notices.unlink(missing_ok=True)
    return daemon


def _launch_on(
    backend: Backend, scratch: _Scratch, folder: Path, options: Mapping[str, Any]
) -> subprocess.Popen[bytes]:
    if backend == "auto" and not any(map(os.path.exists, _GPU_DRIVER_FILES)):
        backend = "cpu"
    if backend != "auto":
        return _launch(scratch, folder, _command(scratch, backend, options))
    try:
        return _launch(scratch, folder, _command(scratch, "cuda", options))
    except StartError as error:
        warning = f"matmuld runs on the CPU. The GPU takes `pip install matmuld[cuda]`, and here {error}"
    daemon = _launch(scratch, folder, _command(scratch, "cpu", options))
    warnings.warn(warning, RuntimeWarning, stacklevel=4)
    return daemon


class PrivateClient(Client):
    """Made by `start`: a client whose `close` also stops its daemon, in the process that started it."""

    def __init__(
        self, folder: Path | None, matrices: Mapping[str, Any], backend: Backend, options: Mapping[str, Any]
    ) -> None:
        self._scratch = scratch = _Scratch(options.get("socket"))
        state = folder or scratch.path / "state"
        try:
            entries = {name: scratch.entry(source) for name, source in matrices.items()}
            config = {"state_dir": str(state), "state_name": "state", "matrices": entries}
            scratch.config.write_text(json.dumps(config))
            self._daemon = _launch_on(backend, scratch, state, options)
        except BaseException:
            shutil.rmtree(scratch.path, ignore_errors=True)
            raise
        super().__init__(Settings(str(scratch.socket), "auto", None, 0, SPIN_US))
        self._folder = folder
        _running.append(self)

    def close(self) -> None:
        super().close()
        try:
            _running.remove(self)
        except ValueError:
            return
        _stop(self._daemon)
        shutil.rmtree(self._scratch.path, ignore_errors=True)


_running: list[PrivateClient] = []
os.register_at_fork(after_in_child=_running.clear)


@atexit.register
def _stop_all() -> None:
    for client in _running.copy():
        client.close()


def start(
    folder: str | os.PathLike[str] | None = None,
    *,
    matrices: Mapping[str, Any] | None = None,
    backend: Backend = "auto",
    options: Mapping[str, Any] | None = None,
) -> Client:
    """Starts a daemon that runs until its client is closed or this process ends, and gives that client.

    Tables and puts are kept in `folder`, or without one until the daemon stops. Starting on a folder again,
    as a notebook does, first stops this process's daemon there. "auto" is the GPU if there is one.

    Each matrix is an array or tensor of shape (N, K), a file's path, or an entry as in the config file. An
    entry may hold arrays: under "weights" in place of "file", and in its "vectors". Matrices made from arrays
    are writable. `options` are the daemon's, as for `--set`; "socket" gives other processes a fixed path.
    """
    if folder is not None and "state_dir" in (options or {}):
        raise ValueError("a folder and the option state_dir both say where tables are kept; give one")
    path = None if folder is None else Path(folder).expanduser().resolve()
    for client in _running.copy():
        if path is not None and client._folder == path:
            client.close()
    return PrivateClient(path, matrices or {}, backend, options or {})


@contextlib.contextmanager
def serve(
    matrices: Mapping[str, Any], *, backend: Backend = "auto", options: Mapping[str, Any] | None = None
) -> Iterator[Client]:
    """`start`, for the length of a `with` block."""
    with start(matrices=matrices, backend=backend, options=options) as client:
        yield client


@functools.cache
def temporary_client() -> Client:
    """One daemon for everything in this process that was given no client."""
    return start()
