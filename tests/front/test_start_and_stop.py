"""Starting, reloading and stopping: what clients, probes and systemd see, and the exit statuses."""

import contextlib
import json
import os
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import MATMULD, Daemon, StartError, assert_right, random_rows, reference, run, wait_until
from harness.kserve import connect, error_of, infer, infer_bytes, receive
from harness.machine import PATIENCE_S

pytest_plugins = ["harness.mock_device"]

B = random_rows(33, 17)
A = random_rows(3, 17)


def health(daemon):
    response = daemon.http("/health")
    return response.status, json.loads(response.body)


def codes(daemon):
    """The answers of live, ready and a model's ready."""
    return [
        daemon.http(path).status for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/w/ready")
    ]


def test_version_and_help():
    assert run(MATMULD, "--version").stdout.startswith("matmuld 0.")
    assert "health.hang_ms" in run(MATMULD, "--help").stdout


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["--supports", "sm_90", "--targets", "sm_80,sm_90a"], 0),
        (["--supports", "sm_75", "--targets", "sm_80"], 1),
        (["--supports", "hopper", "--targets", "sm_80"], 2),
        (["--supports"], 2),
        (["--no-such-flag"], 78),
        (["--backend", "cpu", "--matrix", "w=missing.npy", "--check"], 78),
        (["--backend", "cpu", "--matrix", "w=random:8x8", "--http", "8642", "--check"], 78),
    ],
)
def test_exit_status(words, status):
    result = run(MATMULD, *words)
    assert result.returncode == status
    assert result.stdout if status < 2 else result.stderr


def test_check_does_not_listen(backend, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--socket", tmp_path / "s", "--http", f"127.0.0.1:{taken.getsockname()[1]}"]
        result = run(MATMULD, "--backend", backend, "--matrix", "w=random:8x8", *flags, "--check")
    assert (result.returncode, "the check passed" in result.stderr) == (0, True), result.stderr
    assert not (tmp_path / "s").exists()


def test_a_port_in_use_exits_78_and_leaves_no_socket(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ["--socket", "s", "--http", f"127.0.0.1:{taken.getsockname()[1]}"]
        result = run(MATMULD, "--backend", "cpu", "--matrix", "w=random:8x8", *flags, cwd=tmp_path)
    assert result.returncode == 78
    assert "Address already in use" in result.stderr
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(("fault", "status"), [("no_device", 69), ("wrong_result", 70)])
def test_a_start_without_a_checked_product_is_never_ready(device, fault, status):
    device.cause(fault)
    with pytest.raises(StartError) as failure:
        device.start({"w": B})
    assert failure.value.status == status
    assert "READY=1" not in device.notices


def test_a_bad_config_is_named_in_the_status_line(device):
    with pytest.raises(StartError):
        device.start({"w": {"fiel": "w.npy"}})
    device.wait_notice('"fiel"')


def test_health_says_starting_until_the_device_has_computed(device):
    device.cause("stuck_open")
    daemon = device.start({"w": B}, wait=False)
    device.wait_met("stuck_open")
    status, page = health(daemon)
    assert (status, page["status"], page["device"], page["checked_age_s"]) == (503, "starting", None, None)
    assert codes(daemon) == [200, 503, 503]
    assert daemon.http("/metrics").status == 200
    assert error_of(infer(daemon, "w", A)) == (503, "unavailable")
    with daemon.connect() as wire:
        wire.send_gemm(A)
        assert wire.receive().code == "unavailable"
    device.wait_notice("EXTEND_TIMEOUT_USEC=")
    assert "READY=1" not in device.notices

    device.mend("stuck_open")
    device.wait_notice("READY=1")
    status, page = health(daemon)
    assert (status, page["status"], page["reason"], page["matrices"]) == (200, "ready", "", ["w"])
    assert page["device"].startswith("CPU")
    assert page["checked_age_s"] >= 0
    assert codes(daemon) == [200, 200, 200]


@pytest.mark.parametrize("device_opens", [True, False])
def test_a_stop_in_mid_start_exits_0(device, device_opens):
    device.cause("stuck_open")
    daemon = device.start({"w": B}, options={} if device_opens else {"limits.drain_ms": 50}, wait=False)
    device.wait_met("stuck_open")
    daemon.signal(signal.SIGTERM)
    device.wait_notice("STOPPING=1")
    if device_opens:
        device.mend("stuck_open")
    assert daemon.wait() == 0
    assert "READY=1" not in device.notices
    assert not daemon.socket.exists()


def test_sighup_reloads_and_reports_to_systemd(device):
    daemon = device.start({"w": B})
    daemon.write_config({"w": B, "second": B})
    device.cause("stuck_upload")
    daemon.signal(signal.SIGHUP)
    device.wait_notice("RELOADING=1")
    reloading = device.notices.index("RELOADING=1")
    wait_until(lambda: any("STATUS=loading matrix" in notice for notice in device.notices[reloading:]))
    assert_right(daemon.gemm(A), reference(A, B))
    device.mend("stuck_upload")
    wait_until(lambda: health(daemon)[1]["matrices"] == ["second", "w"])

    daemon.write_config({"w": {"file": "gone\nREADY=0.npy"}})
    daemon.signal(signal.SIGHUP)
    device.wait_notice("the last reload failed")
    assert not any(notice.startswith("READY=0") for notice in device.notices)
    assert health(daemon)[1]["matrices"] == ["second", "w"]


@pytest.mark.parametrize("by_signal", [True, False])
def test_the_status_line_keeps_what_the_last_reload_left_undone(device, by_signal):
    daemon = device.start({"w": B}, env={"WATCHDOG_USEC": 40_000})

    def status_line():
        return [notice for notice in device.notices if notice.startswith("STATUS=")][-1]

    def assert_status_settles(pattern):
        wait_until(lambda: re.fullmatch(pattern, status_line()), f"the status {pattern}", timeout_s=10)
        ticks = device.notices.count("WATCHDOG=1")
        wait_until(lambda: device.notices.count("WATCHDOG=1") > ticks + 2, "the supervisor's next turns")
        assert re.fullmatch(pattern, status_line())

    with daemon.connect() as wire:
        daemon.write_config({"w": B, "slow": B, "z": B * float("nan")})
        device.cause("stuck_upload")
        if by_signal:
            daemon.signal(signal.SIGHUP)
        else:
            wire.send({"op": "reload"})
        device.wait_met("stuck_upload")
        wait_until(lambda: "loading matrix" in status_line(), "a report of progress")
        device.mend("stuck_upload")
        assert_status_settles('STATUS=ready, but the last reload failed: matrix "z".*')

    daemon.write_config({"w": B}, {"limits": {"regions": 3}})
    daemon.call("reload")
    assert_status_settles("STATUS=ready, but these options need a restart: limits.regions")
    daemon.write_config({"w": B})
    daemon.call("reload")
    assert_status_settles("STATUS=ready")


def begin_drain(device, **options):
    """A draining daemon, and two clients whose accepted requests it has not computed yet."""
    daemon = device.start({"w": B}, options=options)
    device.cause("endless_kernel")
    wire, web = daemon.connect(), connect(daemon.http_port)
    web.sendall(infer_bytes("w", A))
    device.wait_met("endless_kernel")
    wire.send_gemm(A)
    wait_until(lambda: daemon.call("stats")["queued_rows"] > 0)
    daemon.signal(signal.SIGTERM)
    wait_until(lambda: daemon.status() == "draining")
    return daemon, wire, web


@pytest.mark.parametrize("reads", [True, False])
def test_a_chatty_connection_does_not_delay_the_exit(device, reads):
    daemon, wire, web = begin_drain(device, **{"limits.drain_ms": 600_000})
    asked = threading.Event()

    def chatter(chatty):
        with contextlib.suppress(ConnectionError):
            while True:
                chatty.sendall(b'{"op":"health"}\n{"op":"alloc","size":1}\n' * 50)
                if reads:
                    chatty.recv(1 << 20)
                asked.set()

    with web, socket.socket(socket.AF_UNIX) as chatty, ThreadPoolExecutor(1) as pool:
        chatty.settimeout(PATIENCE_S)
        chatty.connect(str(daemon.socket))
        chatting = pool.submit(chatter, chatty)
        assert asked.wait(PATIENCE_S)
        device.mend("endless_kernel")
        assert_right(wire.receive().array, reference(A, B))
        try:
            assert daemon.wait() == 0
        finally:
            chatty.shutdown(socket.SHUT_RDWR)
        chatting.result()


def test_sigint_cuts_a_drain_short(device):
    daemon, wire, web = begin_drain(device, **{"limits.drain_ms": 600_000})
    with web:
        assert codes(daemon) == [200, 503, 503]
        daemon.signal(signal.SIGINT)
        daemon.wait_log("before the drain has finished")
        assert (wire.receive().code, wire.at_end()) == ("unavailable", True)
        assert error_of(receive(web)) == (503, "unavailable")
        device.mend("endless_kernel")
        assert daemon.wait() == 0


def test_socket_activation_serves_a_caller_that_came_first(tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as caller:
        listener.bind(str(path))
        listener.listen()
        caller.connect(str(path))
        caller.sendall(b'{"op":"health"}\n')
        shell = ["bash", "-c", f'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&{listener.fileno()}', "bash"]
        with Daemon({"w": B}, socket=path, prefix=shell, pass_fds=[listener.fileno()]):
            assert json.loads(caller.recv(4096))["ok"]
    assert path.exists()


def test_the_descriptor_limit_is_raised():
    with Daemon({"w": B}, prefix=["prlimit", "--nofile=64:512"]) as daemon:
        limits = Path(f"/proc/{daemon.pid}/limits").read_text().splitlines()
    assert next(line for line in limits if "open files" in line).split()[3:5] == ["512", "512"]


def test_log_lines_carry_a_priority_only_in_the_journal(tmp_path):
    with (tmp_path / "log").open("w") as log:
        own = os.fstat(log.fileno())
        for inode in (own.st_ino, own.st_ino + 1):
            env = {"JOURNAL_STREAM": f"{own.st_dev}:{inode}"}
            Daemon({"w": B}, env=env, stderr=log).close()
    stops = [line for line in (tmp_path / "log").read_text().splitlines() if line.endswith("stopped")]
    assert stops == ["<6>stopped", "matmuld: stopped"]
