"""The shipped units: read by systemd-analyze, then run by a real systemd on the CPU backend."""

import contextlib
import json
import os
import threading

import numpy as np
import pytest

from harness import (
    ROOT,
    Wire,
    WireError,
    assert_right,
    assert_same_bits,
    need,
    random_rows,
    reference,
    run,
    wait_until,
)
from harness.systemd import Systemd, install

pytestmark = pytest.mark.plain_build

SERVICE = "matmuld.service"
SOCKET = "/run/matmuld/matmuld.sock"
CONFIG = "/opt/matmuld/etc/matmuld/matmuld.json"
A, B = random_rows(3, 64), random_rows(48, 64)

# There is no journal, and the tests would rather not wait.
DROP_IN = """[Service]
StandardOutput=append:/mnt/service.log
RestartSec=100ms
WatchdogSec=2
LimitCORE=0
"""


@pytest.mark.parametrize("unit", ["matmuld.service", "matmuld@.service"])
def test_exposure_is_at_most_2_5(unit):
    result = run(
        need("systemd-analyze"), "security", "--offline=true", "--threshold=25", ROOT / "systemd" / unit
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_installed_units_have_no_line_that_systemd_ignores(tmp_path):
    prefix = tmp_path / "a prefix"
    install(prefix)
    units = sorted((prefix / "lib/systemd/system").iterdir())
    assert len(units) == 4
    result = run(need("systemd-analyze"), "verify", "--man=no", "--recursive-errors=no", *units)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_service_may_make_device_nodes_and_open_that_of_wsl():
    lines = (ROOT / "systemd" / SERVICE).read_text().splitlines()
    allowed = dict(line.split("=")[1].split() for line in lines if line.startswith("DeviceAllow="))
    assert allowed.pop("/dev/dxg") == "rw"
    assert allowed["char-nvidia"] == allowed["char-nvidia-uvm"] == "rwm"
    assert all("m" in access for access in allowed.values())


def test_the_template_is_run_and_sandboxed_like_the_service():
    def rules(name):
        return (ROOT / "systemd" / name).read_text().split("ExecReload=")[1].split("[Install]")[0]

    assert rules("matmuld@.service") == rules("matmuld.service")


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    machine = Systemd(tmp_path_factory.mktemp("systemd"))
    for unit in ("matmuld.service", "matmuld@.service"):
        (machine.folder / "units" / f"{unit}.d").mkdir()
        (machine.folder / "units" / f"{unit}.d" / "test.conf").write_text(DROP_IN)
    with machine:
        machine.path("/var/lib/matmuld").mkdir()
        np.save(machine.path("/var/lib/matmuld/b.npy"), B)
        yield machine


@pytest.fixture
def systemd(booted):
    configure(booted)
    yield booted
    booted.systemctl("stop", "matmuld*")
    booted.systemctl("reset-failed")
    print((booted.folder / "service.log").read_text())


def configure(systemd, matrices=None, backend="cpu"):
    """The shipped config with another backend, and by default B in place of its matrix."""
    config = json.loads((ROOT / "config/matmuld.json").read_text())
    config["backend"] = backend
    if matrices != "shipped":
        config["matrices"] = matrices or {"b": {"file": "/var/lib/matmuld/b.npy"}}
    systemd.path(CONFIG).write_text(json.dumps(config))


def product(systemd, socket=SOCKET):
    with Wire(systemd.path(socket)) as wire:
        return wire.gemm(A, matrix="b")


def product_once_ready(systemd):
    def attempt():
        try:
            return [product(systemd)]
        except WireError as error:
            assert error.retry, error

    return wait_until(attempt, "a product")[0]


def test_start_returns_once_the_shipped_matrix_serves(systemd):
    configure(systemd, "shipped")
    systemd.systemctl("start", SERVICE)
    with Wire(systemd.path(SOCKET)) as wire:
        assert wire.gemm(random_rows(1, 4096)).shape == (1, 2048)
    assert systemd.show(SERVICE, "StatusText")
    status = systemd.path(f"/proc/{systemd.show(SERVICE, 'MainPID')}/status").read_text()
    assert "Uid:\t0\t" not in status
    assert "CapBnd:\t0000000000000000" in status
    assert "Seccomp:\t2" in status

    systemd.systemctl("stop", SERVICE)
    assert (systemd.show(SERVICE, "Result"), systemd.show(SERVICE, "ExecMainStatus")) == ("success", "0")


def test_only_the_group_may_connect(systemd):
    systemd.systemctl("start", SERVICE)
    nobody = ["setpriv", "--reuid=65534", "--regid=65534"]
    health = ["env", f"MATMULD_SOCKET={SOCKET}", "/opt/matmuld/bin/matmulctl", "health"]
    group = os.stat(systemd.path(SOCKET)).st_gid
    assert f"matmuld:x:{group}:" in systemd.path("/etc/group").read_text()
    assert systemd.run(*nobody, f"--groups={group}", *health).returncode == 0
    assert "ermission denied" in systemd.run(*nobody, "--clear-groups", *health).stderr


def test_a_connection_starts_the_service(systemd):
    systemd.systemctl("start", "matmuld.socket")
    assert systemd.show(SERVICE, "ActiveState") == "inactive"
    assert_right(product_once_ready(systemd), reference(A, B))


def test_reload_waits_and_fails_when_the_reload_does(systemd):
    systemd.systemctl("start", SERVICE)
    before = product(systemd)
    configure(systemd, {"b": {"file": "missing.npy"}})
    assert systemd.run("systemctl", "reload", SERVICE).returncode != 0
    assert systemd.show(SERVICE, "ActiveState") == "active"
    assert_same_bits(product(systemd), before)

    configure(systemd, {"b": {"random": "5x64"}})
    systemd.systemctl("reload", SERVICE)
    assert product(systemd).shape == (3, 5)


@contextlib.contextmanager
def callers(systemd):
    """Connects over and over. No connection may be refused, and no answer wrong."""
    expected, done, faults = product(systemd), threading.Event(), []

    def call():
        while not done.wait(0.005):
            try:
                assert_same_bits(product(systemd), expected)
            except (EOFError, BrokenPipeError, ConnectionResetError):
                pass  # it was open when its daemon ended
            except Exception as error:
                if not getattr(error, "retry", False):
                    faults.append(error)

    threads = [threading.Thread(target=call) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        yield
        assert_same_bits(product_once_ready(systemd), expected)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert faults == []


@pytest.mark.parametrize(
    "command",
    [["restart"], ["kill", "--signal=KILL"], ["kill", "--signal=STOP"]],
    ids=["restart", "kill", "watchdog"],
)
def test_callers_outlive_the_daemon(systemd, command):
    systemd.systemctl("start", SERVICE)
    first = systemd.show(SERVICE, "MainPID")
    with callers(systemd):
        systemd.systemctl(*command, SERVICE)
        wait_until(lambda: systemd.show(SERVICE, "MainPID") not in ("0", first), "another daemon")


def test_a_put_outlives_the_daemon(systemd):
    configure(systemd, {"kept": {"random": "5x64", "writable": True}})
    systemd.systemctl("start", SERVICE)
    with Wire(systemd.path(SOCKET)) as wire:
        wire.call("put", B.tobytes(), shape=B.shape, dtype="f16")
    systemd.systemctl("restart", SERVICE)
    with Wire(systemd.path(SOCKET)) as wire:
        assert_right(wire.gemm(A), reference(A, B))


def test_status_shows_a_long_load(systemd):
    configure(systemd, {f"m{i}": {"random": "512x1024"} for i in range(4000)})
    systemd.systemctl("start", "--no-block", SERVICE)
    wait_until(lambda: " of 4000): " in systemd.show(SERVICE, "StatusText"), "progress")


def test_the_service_sees_the_pipes_of_mps_and_no_more_of_tmp(systemd):
    systemd.path("/tmp/nvidia-mps").mkdir()
    systemd.path("/tmp/nvidia-mps/control").touch()
    systemd.path("/tmp/other").touch()
    systemd.systemctl("start", SERVICE)
    seen = systemd.run("find", f"/proc/{systemd.show(SERVICE, 'MainPID')}/root/tmp/", "-printf", "%P ")
    assert seen.stdout.split() == ["nvidia-mps", "nvidia-mps/control"]


def test_an_idle_daemon_feeds_the_watchdog(systemd):
    systemd.systemctl("start", SERVICE)
    first = systemd.show(SERVICE, "WatchdogTimestampMonotonic")
    pid = systemd.show(SERVICE, "MainPID")
    wait_until(lambda: systemd.show(SERVICE, "WatchdogTimestampMonotonic") != first, "the watchdog to be fed")
    assert systemd.show(SERVICE, "MainPID") == pid


def test_a_bad_config_stops_service_and_socket_until_it_is_mended(systemd):
    configure(systemd, {"b": {"fiel": "b.npy"}})
    systemd.systemctl("start", "matmuld.socket")
    with Wire(systemd.path(SOCKET)) as queued:
        assert queued.at_end()
    wait_until(lambda: systemd.show(SERVICE, "ActiveState") == "failed", "the service to fail")
    assert [systemd.show(SERVICE, name) for name in ("ExecMainStatus", "Result", "NRestarts")] == [
        "78",
        "exit-code",
        "0",
    ]
    wait_until(lambda: systemd.show("matmuld.socket", "ActiveState") == "inactive", "the socket to stop")

    configure(systemd)
    systemd.systemctl("start", SERVICE)
    assert_right(product(systemd), reference(A, B))


def test_a_failed_start_is_reported_as_one_with_its_cause(systemd):
    configure(systemd, {"b": {"fiel": "b.npy"}})
    assert "failed because" in systemd.run("systemctl", "start", SERVICE).stderr
    assert '"fiel"' in systemd.show(SERVICE, "StatusText")


def test_the_service_keeps_trying_for_a_gpu(systemd):
    if not systemd.path("/opt/matmuld/lib/matmuld/cuda.so").exists():
        pytest.skip("this build has no CUDA module")
    configure(systemd, backend="cuda")  # whatever the host has, there is no GPU in the private /dev
    assert systemd.run("systemctl", "start", SERVICE).returncode != 0
    wait_until(lambda: int(systemd.show(SERVICE, "NRestarts")) >= 2, "two restarts")
    assert "--backend cpu" in (systemd.folder / "service.log").read_text()


def test_template_instances_run_side_by_side(systemd):
    systemd.systemctl("start", "matmuld@0.service", "matmuld@1.service")
    first, second = (product(systemd, f"/run/matmuld/matmuld-{gpu}.sock") for gpu in (0, 1))
    assert_right(first, reference(A, B))
    assert_same_bits(second, first)
    systemd.systemctl("reload", "matmuld@1.service")
