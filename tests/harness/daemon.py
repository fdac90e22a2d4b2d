"""Starts and stops a real daemon, and fails the test if it ends badly."""

import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import weakref
from pathlib import Path

import numpy as np
import safetensors.numpy

from harness.machine import BUILD, MATMULD, PATIENCE_S, PYTHON_PACKAGES, free_port, wait_until
from harness.wire import Wire

_SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|FATAL): \w+Sanitizer|: runtime error: ")
_INHERITED_FROM_A_SERVICE = ("MATMULD_SOCKET", "NOTIFY_SOCKET", "WATCHDOG_USEC", "JOURNAL_STREAM")


def _environment(extra):
    own = {name: value for name, value in os.environ.items() if name not in _INHERITED_FROM_A_SERVICE}
    own["PYTHONPATH"] = ":".join(filter(None, [str(PYTHON_PACKAGES), own.get("PYTHONPATH")]))
    if (bundled := BUILD / "lib" / "host").exists():  # which a test's copy of a program cannot find by itself
        own["LD_LIBRARY_PATH"] = ":".join(filter(None, [own.get("LD_LIBRARY_PATH"), str(bundled)]))
    return {**own, **{name: str(value) for name, value in (extra or {}).items()}}


def run(*command, env=None, **options):
    """Runs a program to its end, capturing text. Any exit status is returned; a sanitizer report fails."""
    options = {"timeout": PATIENCE_S, "text": True, "errors": "replace", **options}
    words = [str(word) for word in command]
    result = subprocess.run(words, env=_environment(env), capture_output=True, check=False, **options)
    assert not _SANITIZER_REPORT.search(result.stderr), result.stderr
    return result


class StartError(Exception):
    """The daemon exited before it was ready."""

    def __init__(self, status, log):
        super().__init__(f"matmuld exited with {status} before it was ready:\n{log}")
        self.status = status
        self.log = log


class Daemon:
    """A running matmuld with a folder of its own, which holds its socket, config, weights, state and log.

    `matrices` maps each name to an array, a config entry, or a `--matrix` source. An entry may hold an array
    under "weights", and arrays in its "vectors". `config` is the rest of the config file, `options` go to
    `--set`, `http` listens on a free port, `prefix` is a command to run it under, and `popen` goes to Popen.
    """

    def __init__(
        self,
        matrices=None,
        *,
        backend="cpu",
        config=None,
        options=None,
        flags=(),
        http=False,
        env=None,
        socket=None,
        binary=MATMULD,
        prefix=(),
        wait=True,
        **popen,
    ):
        # Not pytest's tmp_path, which can be too long for a socket address.
        self.folder = Path(tempfile.mkdtemp(prefix="matmuld-"))
        self.backend = backend
        self.socket = Path(socket or self.folder / "socket")
        self.state_dir = self.folder / "state"
        self.config_path = self.folder / "matmuld.json"
        self.http_port = free_port() if http else None
        self.process = None
        self._wires = weakref.WeakSet()
        self._popen = {"env": _environment({"STATE_DIRECTORY": self.state_dir, **(env or {})}), **popen}
        self._judged = False
        words = [*prefix, binary, "--socket", self.socket, "--backend", backend]
        words += self._matrix_flags(matrices or {}, config) + self._option_flags(options or {})
        self.command = [str(word) for word in (*words, *flags)]
        try:
            self.start(wait)
        except BaseException:
            self._discard()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _matrix_flags(self, matrices, config):
        sources = {name: value for name, value in matrices.items() if isinstance(value, str | Path)}
        entries = {name: value for name, value in matrices.items() if name not in sources}
        flags = [word for name, source in sources.items() for word in ("--matrix", f"{name}={source}")]
        if entries or config is not None:
            self.write_config(entries, config)
            flags += ["--config", self.config_path]
        return flags

    def _option_flags(self, options):
        flags = ["--http", f"127.0.0.1:{self.http_port}"] if self.http_port else []
        if options.get("http.infer") and "http.token_file" not in options:
            options = {"http.open_to_local_users": True, **options}
        for key, value in options.items():
            flags += ["--set", f"{key}={json.dumps(value) if isinstance(value, bool) else value}"]
        return flags

    def write_config(self, matrices, config=None):
        """Writes the config file and any arrays that it needs; call it again before a reload."""
        config = dict(config or {})
        matrices = {**config.get("matrices", {}), **matrices}
        if matrices:
            config["matrices"] = {name: self._entry(name, value) for name, value in matrices.items()}
        self.config_path.write_text(json.dumps(config, default=os.fspath))

    def _entry(self, name, value):
        entry = {"weights": value} if isinstance(value, np.ndarray) else dict(value)
        if "weights" in entry:
            entry["file"] = self._save(name, entry.pop("weights"))
        if isinstance(entry.get("vectors"), dict):
            entry["vectors"] = {key: self._vector(f"{name}.{key}", v) for key, v in entry["vectors"].items()}
        return entry

    def _vector(self, stem, value):
        return {"file": self._save(stem, value), "tensor": "t"} if isinstance(value, np.ndarray) else value

    def _save(self, stem, array):
        name = f"{stem}.safetensors"
        safetensors.numpy.save_file({"t": np.ascontiguousarray(array)}, self.folder / name)
        return name

    def start(self, wait=True):
        """Starts the same command, which after `stop` or `kill` is a restart."""
        self._judged = False
        with (self.folder / "log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(self.command, **{**streams, **self._popen})
        if wait:
            self.wait_ready()

    def wait_ready(self):
        wait_until(lambda: self.process.poll() is not None or self.status() == "ready", "a ready daemon")
        if self.process.returncode is not None:
            raise StartError(self.wait(), self.log)

    def status(self):
        """What the `health` op says, or None if nothing answers."""
        try:
            with Wire(self.socket) as wire:
                return wire.request({"op": "health"}).header.get("status")
        except (OSError, EOFError):
            return None

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def wait_log(self, text):
        wait_until(lambda: text in self.log, f"{text!r} in the log")

    def connect(self, **options):
        wire = Wire(self.socket, **options)
        self._wires.add(wire)
        return wire

    def call(self, op, payload=None, **fields):
        """One request on a connection of its own."""
        with self.connect() as wire:
            return wire.call(op, payload, **fields)

    def gemm(self, a, **fields):
        with self.connect() as wire:
            return wire.gemm(a, **fields)

    def http(self, path, method="GET", body=None, headers=None):
        """One HTTP request. The response has `status`, `headers` and `body`."""
        connection = http.client.HTTPConnection("127.0.0.1", self.http_port, timeout=PATIENCE_S)
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            response.body = response.read()
            return response
        finally:
            connection.close()

    def signal(self, number):
        self.process.send_signal(number)

    def wait(self):
        """Waits for the exit and returns its status, which is then the caller's to judge."""
        status = self.process.wait(PATIENCE_S)
        self._judged = True
        assert not _SANITIZER_REPORT.search(self.log), self.log
        return status

    def stop(self):
        self.signal(signal.SIGTERM)
        status = self.wait()
        assert status == 0, f"matmuld exited with {status}:\n{self.log}"

    def kill(self):
        self.process.kill()
        self.wait()

    def close(self):
        """Stops the daemon, unless the test has seen to its end, and removes its folder."""
        try:
            for wire in list(self._wires):
                wire.close()
            if not self._judged:
                self.stop()
        finally:
            self._discard()

    def _discard(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
