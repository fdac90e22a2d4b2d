"""A real systemd in namespaces of its own, with the project installed in it under /opt/matmuld."""

import os
import subprocess
from pathlib import Path

import pytest

from harness.daemon import run
from harness.machine import BUILD, need, wait_until

TARGETS = ("test", "sysinit", "basic", "sockets", "shutdown")


def install(prefix, destdir=""):
    if not (BUILD / "cmake_install.cmake").exists():
        pytest.skip("a bundle cannot be installed")
    result = run(need("cmake"), "--install", BUILD, "--prefix", prefix, env={"DESTDIR": destdir})
    assert result.returncode == 0, result.stderr


def _make_cgroup():
    """A child of this process's cgroup, so that systemd takes over nothing else."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    root = next((mount[1] for mount in mounts if mount[2] == "cgroup2"), None)
    if root is None:
        pytest.skip("a private systemd needs cgroup version 2")
    own = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
    cgroup = Path(root + own, f"matmuld-test-{os.getpid()}")
    try:
        cgroup.mkdir()
    except OSError as error:
        pytest.skip(f"a private systemd needs a cgroup of its own: {error}")
    return cgroup


class Systemd:
    """`folder`, which is /mnt inside, holds `units` for drop-ins and `opt/matmuld` with the install."""

    def __init__(self, folder):
        if os.geteuid() != 0 or run(need("unshare"), "-pfmnuiC", "--mount-proc", "true").returncode != 0:
            pytest.skip("a private systemd needs root, with the right to make namespaces")
        need("systemctl")
        self.folder = folder
        install("/opt/matmuld", folder)
        folder.chmod(0o755)
        for name in ("units", "etc"):
            (folder / name).mkdir(exist_ok=True)
        for name in TARGETS:
            (folder / "units" / f"{name}.target").write_text("[Unit]\nDefaultDependencies=no\n")

    def __enter__(self):
        self._cgroup = _make_cgroup()
        script = 'echo $$ > "$0/cgroup.procs" && exec unshare -pfmnuiC --mount-proc --kill-child sh "$@"'
        boot = Path(__file__).with_name("systemd_boot.sh")
        with (self.folder / "boot.log").open("w") as log:
            self._unshare = subprocess.Popen(
                ["sh", "-c", script, self._cgroup, boot, self.folder],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            wait_until(self._has_booted, "systemd to boot")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._unshare.kill()
        self._unshare.wait()
        wait_until(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text(), "systemd to end")
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            os.rmdir(folder)

    def _has_booted(self):
        assert self._unshare.poll() is None, (self.folder / "boot.log").read_text()
        children = run("pgrep", "--parent", self._unshare.pid, "--exact", "systemd").stdout.split()
        # Nothing is run inside before this: until the script has ended, /run is still the host's.
        if not children:
            return False
        self.pid = int(children[0])
        return self.run("systemctl", "is-active", "test.target").returncode == 0

    def path(self, inside):
        """How this process reaches a path that is inside."""
        return Path(f"/proc/{self.pid}/root{inside}")

    def run(self, *command):
        return run("nsenter", "--target", self.pid, "--all", "--root", "--wd", *command)

    def systemctl(self, *words):
        result = self.run("systemctl", *words)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def show(self, unit, name):
        return self.systemctl("show", "--value", "--property", name, unit)
