"""`overloaded` arrives while its payload is still unsent, and the connection then goes on."""

import contextlib
import fcntl
import os
import signal
import socket
import struct
import termios
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import assert_same_bits, frame, gemm_frame, random_rows, wait_until
from harness.kserve import connect, error_of, infer, infer_body, infer_bytes, read_metrics, receive, result_of
from harness.witness import exhausted, holdings, wait_for_holdings

pytest_plugins = ["harness.mock_device"]

MIB = 1 << 20
A = random_rows(1, 512)
LARGE = np.tile(A, (8 * MIB // A.nbytes, 1))
ENOUGH = 2 * MIB  # to be refused
OPTIONS = {"limits.memory_bytes": 16 * MIB, "limits.region_bytes": 16 * MIB, "http.infer": True}


@pytest.fixture(scope="module")
def shared_daemon(start_shared_daemon):
    return start_shared_daemon({"w": "random:64x512"}, options=OPTIONS, http=True)


@pytest.fixture
def daemon(shared_daemon):
    """Has room only for short requests, and afterwards must give everything back."""
    before = holdings(shared_daemon)
    with exhausted(shared_daemon):
        yield shared_daemon
    wait_for_holdings(shared_daemon, before)


def test_the_refusal_comes_first_in_its_order_and_once(daemon):
    request = gemm_frame(LARGE, id=2)
    with daemon.connect() as wire:
        wire.send_raw(gemm_frame(A, id=1) + request[:ENOUGH])
        first, refusal = wire.receive(), wire.receive()
        assert (first["id"], refusal["id"], refusal.code) == (1, 2, "overloaded")
        wire.send_raw(request[ENOUGH:] + frame({"op": "health", "id": 3}))
        assert wire.receive().check()["id"] == 3


@pytest.mark.parametrize("missing_bytes", [1, 4 * MIB])
def test_a_refused_frame_that_is_cut_short_ends_the_connection_without_a_second_answer(daemon, missing_bytes):
    with daemon.connect() as wire:
        wire.send_raw(gemm_frame(LARGE, id=1)[:-missing_bytes])
        assert wire.receive().code == "overloaded"
        wire.half_close()
        last = wire.receive()
        assert (last.code, "id" in last, wire.at_end()) == ("bad_frame", False, True)
        assert f" {missing_bytes} bytes" in last.message


def refused_over_http(daemon, request):
    web = connect(daemon.http_port)
    web.sendall(request[:ENOUGH])
    response = receive(web)
    assert error_of(response) == (503, "overloaded")
    return web, response


def test_over_http_the_connection_goes_on(daemon):
    request = infer_bytes("w", LARGE)
    web, response = refused_over_http(daemon, request)
    with web:
        assert not response.will_close
        web.sendall(request[ENOUGH:] + request)
        assert receive(web).status == 503
        web.sendall(infer_bytes("w", A))
        assert_same_bits(result_of(receive(web)), daemon.gemm(A))


def test_refused_bodies_take_no_place_of_short_requests(daemon):
    request = infer_bytes("w", LARGE)
    with contextlib.ExitStack() as stack:
        for _ in range(12):
            stack.enter_context(refused_over_http(daemon, request)[0])
        assert_same_bits(result_of(infer(daemon, "w", A)), daemon.gemm(A))


def in_chunks(a):
    body, headers = infer_body(a)
    head = infer_bytes("w", a, {**headers, "Transfer-Encoding": "chunked"})[: -len(body)]
    head = head.replace(b"\r\nContent-Length: %d" % len(body), b"")
    return head + b"%x\r\n" % len(body) + body + b"\r\n0\r\n\r\n"


@pytest.mark.parametrize("kind", ["close", "HTTP/1.0", "chunks"])
def test_an_http_connection_that_is_to_end_takes_the_whole_body_first(daemon, kind):
    request = {
        "close": infer_bytes("w", LARGE, {"Connection": "close"}),
        "HTTP/1.0": infer_bytes("w", LARGE).replace(b"HTTP/1.1", b"HTTP/1.0", 1),
        "chunks": in_chunks(LARGE),
    }[kind]
    web, response = refused_over_http(daemon, request)
    with web:
        assert response.will_close
        web.sendall(request[ENOUGH:])
        assert web.recv(1) == b""


def test_refused_clients_may_leave_at_any_point(daemon):
    over_http, on_socket = infer_bytes("w", LARGE), gemm_frame(LARGE)
    for i, cut in enumerate(range(ENOUGH, len(on_socket), 250_000)):
        with refused_over_http(daemon, over_http)[0] as web, daemon.connect() as wire:
            web.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", i % 2, 0))
            web.sendall(over_http[ENOUGH:cut])
            wire.send_raw(on_socket[:cut])
    wait_until(lambda: read_metrics(daemon)['matmuld_connections{transport="http"}'] == 1)


@pytest.mark.cpu_only
def test_a_refused_client_that_stalls_is_closed(start_daemon):
    daemon = start_daemon({"w": "random:64x512"}, options={**OPTIONS, "limits.stall_ms": 1000}, http=True)
    with exhausted(daemon), daemon.connect() as wire:
        wire.send_raw(gemm_frame(LARGE, id=1)[:ENOUGH])
        with refused_over_http(daemon, infer_bytes("w", LARGE))[0] as web:
            assert web.recv(1) == b""
        refusal, last = wire.receive(), wire.receive()
        assert (refusal.code, last.code, "id" in last, wire.at_end()) == (
            "overloaded",
            "timeout",
            False,
            True,
        )


@pytest.mark.cpu_only
def test_a_stop_does_not_wait_for_refused_payloads(start_daemon):
    daemon = start_daemon({"w": "random:64x512"}, options={**OPTIONS, "limits.drain_ms": 600_000}, http=True)
    hog = daemon.connect()
    hog.call("alloc", size=13 * MIB)
    wire = daemon.connect()
    wire.send_raw(gemm_frame(LARGE)[:ENOUGH])
    assert wire.receive().code == "overloaded"
    with refused_over_http(daemon, infer_bytes("w", LARGE))[0]:
        daemon.signal(signal.SIGTERM)
        assert daemon.wait() == 0


@pytest.mark.cpu_only
@pytest.mark.usefixtures("backend")
def test_waiting_for_a_turn_to_be_skipped_is_no_stall(device):
    """Endless senders use up the share, so each turn of another client comes after limits.stall_ms."""
    options = {"limits.skip_percent": 1, "limits.stall_ms": 700, "health.hang_ms": 600_000}
    core = min(os.sched_getaffinity(0))
    daemon = device.start({"w": "random:64x512"}, options=options, prefix=["taskset", "-c", core])
    finished = threading.Event()

    def send_endlessly(wire):
        request = gemm_frame(LARGE, matrix="missing")
        while not finished.is_set():
            wire.send_raw(request)
            assert wire.receive().code == "unknown_matrix"

    with ThreadPoolExecutor(6) as threads, contextlib.ExitStack() as stack:
        stack.callback(finished.set)
        device.cause("endless_kernel")
        busy, meek = daemon.connect(), daemon.connect()
        busy.send_gemm(A)
        device.wait_met("endless_kernel")
        stack.callback(device.mend, "endless_kernel")
        senders = [threads.submit(send_endlessly, daemon.connect()) for _ in range(6)]
        wait_until(lambda: daemon.call("stats")["errors"] >= 20, "the burst to be spent")
        request = gemm_frame(LARGE, matrix="missing")
        meek.send_raw(frame({"op": "health"}) + request[:100])  # with no pause between, it joins the crowd
        assert meek.receive()["ok"]
        for start in range(100, 3100, 1000):
            meek.send_raw(request[start : start + 1000])
            wait_until(lambda: fcntl.ioctl(meek.socket, termios.TIOCOUTQ, bytes(4)) == bytes(4), "a turn")
            time.sleep(0.1)  # for the clock to be looked at
    meek.send_raw(request[3100:])
    assert meek.receive().code == "unknown_matrix"
    assert [sender.exception() for sender in senders] == [None] * 6
    assert busy.receive()["ok"]


@contextlib.contextmanager
def refused_calls(daemon, way):
    """Gives a function that writes a long request whole, and then reads its refusal."""
    if way == "socket":
        request = gemm_frame(LARGE, matrix="missing")
        with daemon.connect() as wire:
            yield lambda: wire.send_raw(request) or wire.receive().code
    else:
        request = infer_bytes("missing", LARGE)
        with connect(daemon.http_port) as web:
            yield lambda: web.sendall(request) or error_of(receive(web))[1]


@pytest.mark.cpu_only
@pytest.mark.plain_build
@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(("way", "reconnect"), [("socket", False), ("http", False), ("socket", True)])
def test_a_client_that_has_paused_overtakes_those_that_never_do(device, way, reconnect):
    crowd, calls, finished = 16, [], threading.Event()
    options = {"limits.skip_percent": 10, "health.hang_ms": 600_000}
    core = min(os.sched_getaffinity(0))
    daemon = device.start({"w": "random:64x512"}, options=options, prefix=["taskset", "-c", core])

    def call_endlessly():
        while not finished.is_set():
            with refused_calls(daemon, way) as call:
                calls.append(call())
                while not reconnect and not finished.is_set():
                    calls.append(call())

    def count_calls_during_a_patient_one(call):
        time.sleep(0.1)
        before = len(calls)
        assert call() == "unknown_matrix"
        return len(calls) - before

    with ThreadPoolExecutor(crowd) as threads, contextlib.ExitStack() as stack:
        stack.callback(finished.set)
        device.cause("endless_kernel")
        stack.enter_context(daemon.connect()).send_gemm(A)
        device.wait_met("endless_kernel")
        stack.callback(device.mend, "endless_kernel")
        senders = [threads.submit(call_endlessly) for _ in range(crowd)]
        wait_until(lambda: len(calls) >= 3 * crowd, "the burst to be spent")
        with refused_calls(daemon, way) as call:
            counts = sorted(count_calls_during_a_patient_one(call) for _ in range(5))
    assert counts[2] < crowd // 2
    assert ([sender.exception() for sender in senders], set(calls)) == ([None] * crowd, {"unknown_matrix"})


@contextlib.contextmanager
def behind_a_storm(daemon, *starts):
    """Gives a connection for each start of a request. The daemon meets them at once, after 700 others."""
    with contextlib.ExitStack() as stack:
        daemon.signal(signal.SIGSTOP)
        try:
            for _ in range(700):
                connect(daemon.http_port).close()
            webs = [stack.enter_context(connect(daemon.http_port)) for _ in starts]
            for web, start in zip(webs, starts, strict=True):
                web.sendall(start)
        finally:
            daemon.signal(signal.SIGCONT)
        yield webs


@pytest.mark.cpu_only
def test_in_a_storm_long_requests_are_refused_at_a_glance_and_others_served(daemon):
    request = infer_bytes("w", LARGE)
    starts = [request[:1000], infer_bytes("w", A), b"GET /health HTTP/1.0\r\n\r\n"]
    counter = 'matmuld_errors_total{matrix="w",code="overloaded"}'

    def meet_a_storm():
        for _ in range(2):  # the first only finds that the memory has run out
            refused_over_http(daemon, request)[0].close()
        before = read_metrics(daemon)[counter]
        with behind_a_storm(daemon, *starts) as (long, short, health):
            long.sendall(request[1000:])
            refusal = receive(long)
            assert error_of(refusal) == (503, "overloaded")
            assert_same_bits(result_of(receive(short)), daemon.gemm(A))
            assert receive(health).status == 200
            assert read_metrics(daemon)[counter] == before + 1
            return refusal.will_close and b"coming fast" in refusal.body and long.recv(1) == b""

    wait_until(meet_a_storm, "connections to be accepted fast enough for a storm")
    time.sleep(0.2)
    web, calm = refused_over_http(daemon, request)
    web.close()
    assert not calm.will_close


@pytest.mark.cpu_only
def test_in_a_storm_a_request_that_fits_is_served_and_one_that_never_could_is_told_so(shared_daemon):
    daemon = shared_daemon
    with exhausted(daemon):
        for _ in range(2):
            refused_over_http(daemon, infer_bytes("w", LARGE))[0].close()
    requests = [infer_bytes("w", LARGE[:1024]), infer_bytes("w", np.tile(LARGE, (2, 1)))]
    with behind_a_storm(daemon, *(request[:1000] for request in requests)) as webs:
        for web, request, status in zip(webs, requests, (200, 413), strict=True):
            web.sendall(request[1000:])
            assert receive(web).status == status
