"""The socket file, who may administer through it, and what its clients see of a drain."""

import os
import signal
import socket
import stat

import pytest

from harness import StartError, frame, gemm_frame, random_rows, wait_until
from harness.users import NOBODY, connection_of, needs_root

pytest_plugins = ["harness.mock_device"]
pytestmark = pytest.mark.cpu_only  # none of this involves the backend

MATRICES = {"w": "random:4096x8"}
A = random_rows(1, 8)
GROUP = 4242


@pytest.fixture
def path(start_daemon):
    """A short path where nothing is, in a folder that is cleaned up."""
    return start_daemon(MATRICES).folder / "other"


def test_the_mode_is_0660_whatever_the_umask(start_daemon):
    for umask, options, mode in [(0, {}, 0o660), (0o077, {}, 0o660), (0o022, {"socket_mode": "0600"}, 0o600)]:
        daemon = start_daemon(MATRICES, options=options, umask=umask)
        assert stat.S_IMODE(daemon.socket.stat().st_mode) == mode


def test_a_stale_socket_is_replaced_and_a_stop_removes_it(start_daemon):
    daemon = start_daemon(MATRICES)
    daemon.kill()
    assert daemon.socket.is_socket()
    daemon.start()
    daemon.stop()
    assert not daemon.socket.exists()


def test_a_live_socket_is_left_alone(start_daemon):
    first = start_daemon(MATRICES)
    second = start_daemon(MATRICES, socket=first.socket, wait=False)
    assert second.wait() == 78 and "in use" in second.log
    assert first.status() == "ready"


@pytest.mark.parametrize(
    "make", [lambda p: p.write_text("mine"), os.mkdir, lambda p: p.symlink_to("nowhere")]
)
def test_any_other_file_is_left_alone(start_daemon, path, make):
    def state():  # without the access time, which following a link changes
        found = path.lstat()
        return found.st_ino, found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns

    make(path)
    before = state()
    with pytest.raises(StartError, match="not a socket") as failure:
        start_daemon(MATRICES, socket=path)
    assert (failure.value.status, state()) == (78, before)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("x" * 108, {}, "107 bytes"),
        ("two/deep/socket", {}, "No such file"),
        ("socket", {"socket_group": "no such group"}, "socket_group"),
        ("socket", {"admin_group": "no such group"}, "admin_group"),
    ],
)
def test_an_unusable_socket_is_explained(start_daemon, path, name, options, words):
    with pytest.raises(StartError, match=words) as failure:
        start_daemon(MATRICES, socket=path / name, options=options)
    assert failure.value.status == 78


def test_a_daemon_removes_only_the_socket_that_it_made(start_daemon):
    first = start_daemon(MATRICES)
    first.socket.unlink()
    second = start_daemon(MATRICES, socket=first.socket)
    first.stop()
    assert second.status() == "ready"


@needs_root
def test_who_may_reload_and_put(start_daemon):
    options = {"admin_group": GROUP, "socket_group": NOBODY, "limits.connections": 2}
    daemon = start_daemon({"w": {"random": "1x8", "writable": True}}, options=options)
    daemon.folder.chmod(0o755)
    put = frame({"op": "put", "matrix": "w", "shape": [1, 8], "dtype": "f16"}, A.tobytes())
    for gid, groups, code in [(NOBODY, [], "forbidden"), (GROUP, [NOBODY], None), (NOBODY, [7, GROUP], None)]:
        with connection_of(daemon.socket, gid, groups) as wire:
            wire.send_raw(frame({"op": "reload"}) + put + gemm_frame(A))
            assert [wire.receive().code for _ in range(3)] == [code, code, None]

    with daemon.connect() as first, daemon.connect() as second:
        assert first.call("health")["ok"] and second.call("health")["ok"]
        with connection_of(daemon.socket, NOBODY, []) as wire:
            assert wire.request({"op": "reload"}).code == "forbidden"


def accept_unread_work(daemon, wire):
    """Requests whose replies overflow the socket's buffer, so that they are still owed."""
    wire.send_raw(gemm_frame(random_rows(200, 8)) * 5)
    wait_until(lambda: daemon.call("stats")["requests"] == 5, "the requests to be accepted")


def test_a_drain_answers_what_was_accepted_and_nothing_new(start_daemon):
    daemon = start_daemon(MATRICES, options={"limits.drain_ms": 600_000})
    busy, idle, halfway, stuck = (daemon.connect() for _ in range(4))
    for wire in (halfway, stuck):
        wire.send_raw(gemm_frame(A)[:-1])
    accept_unread_work(daemon, busy)
    daemon.signal(signal.SIGTERM)
    wait_until(lambda: daemon.status() == "draining", "the drain")

    halfway.send_raw(b"\0")
    assert halfway.receive().code == "unavailable"
    assert idle.request({"op": "alloc", "size": 1})["error"]["retry"]
    busy.send_gemm(A)
    assert [busy.receive().code for _ in range(6)] == [None] * 5 + ["unavailable"]
    assert daemon.wait() == 0
    assert idle.at_end() and stuck.receive().code == "unavailable"


def test_drain_ms_ends_the_wait_for_a_client_that_does_not_read(start_daemon):
    daemon = start_daemon(MATRICES, options={"limits.drain_ms": 100, "limits.stall_ms": 600_000})
    with daemon.connect() as wire:
        accept_unread_work(daemon, wire)
        daemon.stop()
        with pytest.raises(EOFError):
            for _ in range(5):
                wire.receive()


def test_waiting_work_is_cancelled_by_a_full_close_only(start_daemon):
    daemon = start_daemon(MATRICES, options={"batch.max_delay_us": 1_000_000, "batch.max_rows": 4})

    def wait_for_queue(rows):
        wait_until(lambda: daemon.call("stats")["queued_rows"] == rows, f"{rows} queued rows")

    with daemon.connect() as staying, daemon.connect() as leaving:
        for wire in (staying, leaving):
            wire.send_gemm(A)
            wire.socket.shutdown(socket.SHUT_WR)
        wait_for_queue(2)
        leaving.close()
        wait_until(lambda: daemon.call("stats")["connections"] == 2, "the close to be noticed")
        daemon.gemm(random_rows(4, 8))
        assert staying.receive()["ok"]
    wait_for_queue(0)
    assert daemon.call("stats")["rows"] == 5


@pytest.mark.parametrize("fault", ["illegal_access", "stuck_driver"])
def test_a_lost_device_fails_every_waiting_request_in_order(device, fault):
    daemon = device.start(MATRICES, options={"health.hang_ms": 1000} if fault == "stuck_driver" else {})
    with daemon.connect() as wire, daemon.connect() as gone:
        region, _ = wire.alloc(1 << 16)
        device.cause(fault)
        gone.send_gemm(A)
        device.wait_met(fault)
        gone.close()
        requests = [
            gemm_frame(A, id=0, out={"region": region}),
            frame({"id": 1, "op": "gemm", "a": A.tolist()}),
            frame({"id": 2, "op": "free", "region": region}),
            gemm_frame(A, id=3),
        ]
        wire.send_raw(b"".join(requests))
        replies = [wire.receive() for _ in requests]
        assert [reply["id"] for reply in replies] == [0, 1, 2, 3]
        assert replies.pop(2).code in (None, "device_failed")  # the region may go before the loop has heard
        assert {reply.code for reply in replies} == {"device_failed"}
    assert daemon.wait() == 70
