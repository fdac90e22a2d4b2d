"""Runs the unchanged daemon on a device that fails on demand, and hears what it tells systemd.

A test module gets the fixture `device` by naming this one in its `pytest_plugins`.
"""

import contextlib
import shutil
import socket
import tempfile
import threading
from pathlib import Path

import pytest

from harness.daemon import Daemon
from harness.machine import BUILD, MATMULD, wait_until


class MockDevice:
    """A copy of the daemon with tests/mock/mock_device.c, which names the faults, as its CUDA module."""

    def __init__(self, folder, stack):
        self.folder = folder
        self.notices = []  # each "NAME=VALUE" sent to NOTIFY_SOCKET, in order
        self._stack = stack
        for place in ("bin", "lib/matmuld"):
            (folder / place).mkdir(parents=True)
        shutil.copy(MATMULD, folder / "bin")
        (folder / "lib/matmuld/cuda.so").symlink_to(BUILD / "tests" / "mock_device.so")
        if (BUILD / "lib" / "host").exists():
            (folder / "lib/host").symlink_to(BUILD / "lib" / "host")
        self._listen_for_notices()

    def _listen_for_notices(self):
        listener = self._stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        listener.bind(str(self.folder / "notify"))

        def listen():
            while message := listener.recv(4096):
                self.notices.extend(message.decode().splitlines())

        thread = threading.Thread(target=listen)
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(listener.sendto, b"", str(self.folder / "notify"))

    def start(self, matrices, *, env=None, options=None, **more):
        """Takes Daemon's arguments. HTTP products are on, and probes are off unless the options say so."""
        env = {"MOCK_DEVICE_FAULTS": self.folder, "NOTIFY_SOCKET": self.folder / "notify", **(env or {})}
        options = {"http.infer": True, "health.probe_ms": 3_600_000, "cpu.threads": 1, **(options or {})}
        binary = self.folder / "bin" / "matmuld"
        daemon = Daemon(matrices, backend="cuda", binary=binary, env=env, options=options, http=True, **more)
        return self._stack.enter_context(daemon)

    def cause(self, fault):
        (self.folder / fault).touch()

    def mend(self, fault):
        (self.folder / fault).unlink()

    def wait_met(self, fault):
        wait_until((self.folder / f"{fault}.met").exists, f"the daemon to meet {fault}")

    def wait_notice(self, text):
        wait_until(lambda: any(text in notice for notice in self.notices), f"the notice {text}")


@pytest.fixture
def device():
    with tempfile.TemporaryDirectory(prefix="matmuld-") as folder, contextlib.ExitStack() as stack:
        yield MockDevice(Path(folder), stack)
