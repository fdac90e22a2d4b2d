"""HTTP under rude clients and past its limits, while a bystander checks every bit of its own replies."""

import contextlib
import json
import os
import resource
import select
import signal
import socket
import struct

import numpy as np
import pytest

from harness import Daemon, assert_same_bits, random_rows, wait_until
from harness.bystander import bystander, holdings
from harness.kserve import (
    JSON_LENGTH,
    connect,
    error_of,
    infer,
    infer_body,
    infer_bytes,
    read_metrics,
    receive,
    result_of,
)

pytest_plugins = ["harness.mock_device"]

B = random_rows(4096, 16)
A = random_rows(3, 16)
MIB = 1 << 20
LIMITS = {"line_bytes": MIB, "tensor_bytes": 16 * MIB, "memory_bytes": 96 * MIB, "stall_ms": 600_000}
CONNECTIONS_MAX, PRODUCTS_MAX = 1024, 960


@pytest.fixture(scope="module")
def shared_daemon(start_shared_daemon):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 16), hard))
    options = {"http.infer": True, **{f"limits.{key}": value for key, value in LIMITS.items()}}
    return start_shared_daemon({"w": B, "deep": "random:8x4096"}, options=options, http=True)


def open_connections(daemon):
    """Other than the one that asks."""
    return read_metrics(daemon)['matmuld_connections{transport="http"}'] - 1


def count_descriptors(daemon):
    return holdings(daemon)["descriptors"]


@pytest.fixture
def daemon(shared_daemon):
    """Keeps a bystander at work during the test, and afterwards wants every descriptor back."""
    daemon, descriptors = shared_daemon, count_descriptors(shared_daemon)
    with bystander(daemon, "w", 16, ("regions", "ring")):  # a payload might be refused along with the rest
        yield daemon
    wait_until(lambda: count_descriptors(daemon) <= descriptors, "the descriptors to come back")
    assert_same_bits(result_of(infer(daemon, "w", A)), daemon.gemm(A, matrix="w"))


def test_requests_split_at_every_byte_or_pipelined(daemon):
    expected = daemon.gemm(A, matrix="w")
    with connect(daemon.http_port) as web:
        web.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in infer_bytes("w", A):
            web.sendall(bytes([byte]))
            os.sched_yield()
        assert_same_bits(result_of(receive(web)), expected)

        web.sendall(infer_bytes("w", A[:, 1:]) + infer_bytes("w", A, {"Connection": "close"}))
        with web.makefile("rb") as stream:
            replies = stream.read()
    assert replies.startswith(b"HTTP/1.1 400")
    assert replies.endswith(expected.tobytes())


def test_clients_that_vanish_at_any_point(daemon):
    requests = [
        infer_bytes("w", A),
        infer_bytes("w", random_rows(40, 16), binary=False),
        b"\xff\0noise\r\n\r\n",
    ]
    for i in range(300):
        request = requests[i % 3]
        with connect(daemon.http_port) as web:
            web.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", i % 2, 0))
            web.sendall(request if i % 5 == 0 else request[: len(request) * i // 300])
    wait_until(lambda: open_connections(daemon) == 0)


def test_a_neighbours_nan_and_earlier_results_never_show(daemon):
    for rows in (1, 7, 300):
        assert np.isnan(result_of(infer(daemon, "w", np.full((rows + 1, 16), np.nan, "f2")))).all()
        assert not result_of(infer(daemon, "w", np.zeros((rows, 16), "f2"))).any()


def test_each_limit_refuses_just_past_its_value(daemon):
    def refusal(response):
        assert error_of(response) == (413, "too_large")
        return json.loads(response.body)["error"]

    body, _ = infer_body(A, binary=False)
    assert daemon.http("/v2/models/w/infer", "POST", body.ljust(MIB)).status == 200
    for too_long in (body.ljust(MIB + 1), iter([body.ljust(MIB + 1)])):
        assert "limits.line_bytes" in refusal(daemon.http("/v2/models/w/infer", "POST", too_long))
    assert infer(daemon, "deep", np.zeros((2048, 4096), "f2")).status == 200
    assert "limits.tensor_bytes" in refusal(infer(daemon, "deep", np.zeros((2049, 4096), "f2")))
    assert "limits.tensor_bytes" in refusal(infer(daemon, "w", np.zeros((2049, 16), "f2")))
    assert "limits.memory_bytes" in refusal(infer(daemon, "w", np.zeros((2048, 16), "f2"), binary=False))
    assert daemon.http("/health", headers={"Filler": "x" * 16_000}).status == 200
    with connect(daemon.http_port) as web:
        web.sendall(b"GET /health HTTP/1.1\r\nFiller: ".ljust(1 << 17, b"x"))
        assert receive(web).status == 431
    unsent = {"Content-Length": 1 << 50, JSON_LENGTH: 100}
    assert "limits.tensor_bytes" in refusal(daemon.http("/v2/models/w/infer", "POST", None, unsent))


@pytest.mark.plain_build
def test_a_crowd_of_idle_connections_cannot_shut_health_out(daemon):
    with contextlib.ExitStack() as stack:
        webs = [stack.enter_context(connect(daemon.http_port)) for _ in range(CONNECTIONS_MAX + 20)]
        assert daemon.http("/health").status == 200
        assert webs[0].recv(1) == b""
        assert open_connections(daemon) <= CONNECTIONS_MAX


@pytest.mark.usefixtures("shared_daemon")
@pytest.mark.cpu_only
@pytest.mark.plain_build
def test_products_past_the_limit_are_refused_and_the_rest_answered(device):
    daemon = device.start({"w": B[:8]}, options={"health.hang_ms": 600_000})
    device.cause("endless_kernel")
    with contextlib.ExitStack() as stack:
        webs = [stack.enter_context(connect(daemon.http_port)) for _ in range(PRODUCTS_MAX + 5)]
        for web in webs:
            web.sendall(infer_bytes("w", A))
        wait_until(lambda: daemon.call("stats")["errors"] == 5, "every place to be taken")
        assert daemon.http("/health").status == 200
        device.mend("endless_kernel")
        assert sorted(receive(web).status for web in webs) == [200] * PRODUCTS_MAX + [503] * 5


def test_health_answers_when_the_descriptors_are_gone():
    with Daemon({"w": B}, http=True, prefix=["prlimit", "--nofile=256"]) as daemon:
        with contextlib.ExitStack() as stack:
            for _ in range(150):
                stack.enter_context(daemon.connect())
                stack.enter_context(connect(daemon.http_port))
            assert [daemon.http("/health").status for _ in range(20)] == [200] * 20
        assert daemon.http("/health").status == 200


@pytest.mark.parametrize("more", ["Content-Length: 3", "Transfer-Encoding: chunked"])
def test_a_body_with_two_lengths_is_refused_and_closed(daemon, more):
    request = infer_bytes("w", A, {"Last": "header"}).replace(b"Last: header", more.encode())
    with connect(daemon.http_port) as web:
        web.sendall(request.partition(b"\r\n\r\n")[0] + b"\r\n\r\n")
        response = receive(web)
        assert (error_of(response), response.will_close) == ((400, "bad_request"), True)


@pytest.mark.cpu_only
def test_half_sent_headers_time_out_however_they_trickle(start_daemon):
    daemon = start_daemon({"w": B}, options={"limits.stall_ms": 300}, http=True)
    with connect(daemon.http_port) as silent, connect(daemon.http_port) as web:
        web.sendall(b"GET /health HTTP/1.1\r\nFiller: ")
        while not select.select([web], [], [], 0.02)[0]:
            web.sendall(b"x")
        assert (error_of(receive(web)), silent.recv(1)) == ((408, "timeout"), b"")


@pytest.mark.cpu_only
@pytest.mark.parametrize("stops", [False, True])
def test_half_a_request_line_is_answered_and_an_idle_connection_is_not(start_daemon, stops):
    daemon = start_daemon({"w": B}, options={"limits.stall_ms": 600_000 if stops else 300}, http=True)
    with connect(daemon.http_port) as idle, connect(daemon.http_port) as reused:
        for web in (idle, reused):
            web.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert receive(web).status == 200
        reused.sendall(b"GET /hea")
        if stops:
            daemon.signal(signal.SIGTERM)
            assert (error_of(receive(reused)), idle.recv(1), daemon.wait()) == ((503, "unavailable"), b"", 0)
        else:
            assert error_of(receive(reused)) == (408, "timeout")
            assert not select.select([idle], [], [], 0)[0]
