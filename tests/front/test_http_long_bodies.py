"""Long HTTP bodies, and their connections afterwards."""

import json
import signal
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import assert_same_bits, random_rows, wait_until
from harness.bystander import holdings, wait_for_holdings
from harness.kserve import (
    JSON_LENGTH,
    connect,
    infer,
    infer_body,
    infer_bytes,
    read_metrics,
    receive,
    result_of,
)

MIB = 1 << 20
K = 24  # so that no chunk ends on a round number
MATRICES = {"w": f"random:20x{K}"}
STOCK = random_rows(97, K)


@pytest.fixture(scope="module")
def shared_daemon(start_shared_daemon):
    options = {"http.infer": True}
    return start_shared_daemon(MATRICES, options=options, http=True)


@pytest.fixture
def daemon(shared_daemon):
    before = holdings(shared_daemon)
    yield shared_daemon
    wait_for_holdings(shared_daemon, before)


def picks_for(seed, body_bytes):
    return np.random.default_rng(seed).integers(len(STOCK), size=body_bytes // (2 * K))


PICKS = picks_for(0, MIB)
LONG = infer_bytes("w", STOCK[PICKS])


class Pipeline:
    """Lets `receive` take several responses from one socket, without losing what it has read ahead."""

    def __init__(self, web):
        self.stream = web.makefile("rb")
        self.readline, self.read, self.flush = self.stream.readline, self.stream.read, self.stream.flush

    def makefile(self, _):
        return self

    def close(self):
        pass


def test_every_byte_arrives_in_its_place_and_in_order(daemon):
    expected = daemon.gemm(STOCK)

    def send(web, data, step):
        for start in range(0, len(data), step):
            web.sendall(data[start : start + step])
            time.sleep(0.003)
        web.shutdown(socket.SHUT_WR)

    def converse(seed):
        picks = [picks_for(seed, size + 1000 * seed) for size in (6 * MIB, 100, 150_000, MIB, 2 * MIB)]
        data = b"".join(infer_bytes("w", STOCK[each]) for each in picks)
        with connect(daemon.http_port) as web, ThreadPoolExecutor(1) as thread:
            sent = thread.submit(send, web, data, len(data) if seed % 2 else 700_001)
            pipeline = Pipeline(web)
            with pipeline.stream:
                for each in picks:
                    assert_same_bits(result_of(receive(pipeline)), expected[each])
                assert pipeline.read(1) == b""
            sent.result()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(converse, range(8)))


def test_long_json_alone_and_before_binary_rows(daemon):
    expected = daemon.gemm(STOCK)[PICKS]
    assert_same_bits(result_of(infer(daemon, "w", STOCK[PICKS[:2000]], binary=False)), expected[:2000])
    body, headers = infer_body(STOCK[PICKS])
    text, rows = body[: headers[JSON_LENGTH]], body[headers[JSON_LENGTH] :]
    for length in (20_000, 300_001):
        response = daemon.http("/v2/models/w/infer", "POST", text.ljust(length) + rows, {JSON_LENGTH: length})
        assert_same_bits(result_of(response), expected)


@pytest.mark.parametrize(
    ("version", "wish", "stays"),
    [("1.1", "close", False), ("1.0", "TE", False), ("1.0", "keep-alive", True), ("1.1", "keep-alive", True)],
)
def test_the_connection_stays_or_ends_as_the_client_wishes(daemon, version, wish, stays):
    request = infer_bytes("w", STOCK[PICKS], {"Connection": wish})
    with connect(daemon.http_port) as web:
        web.sendall(request.replace(b"HTTP/1.1", f"HTTP/{version}".encode(), 1))
        response = receive(web)
        assert (response.status, response.will_close) == (200, not stays)
        if stays:
            assert version == "1.1" or response.headers["Connection"] == "Keep-Alive"
            web.sendall(LONG)
            assert receive(web).body == response.body
        else:
            assert web.recv(1) == b""


@pytest.mark.cpu_only
@pytest.mark.parametrize("ending", ["wished", "stop"])
def test_bytes_after_the_body_do_not_cut_off_the_last_reply(start_daemon, ending):
    daemon = start_daemon({"w": f"random:512x{K}"}, options={"http.infer": True}, http=True)
    request = infer_bytes("w", STOCK[PICKS[:4000]], {"Connection": "close"} if ending == "wished" else {})
    with connect(daemon.http_port) as web:
        web.sendall(request + b"GET /health HTTP/1.1\r\n\r\n")
        assert web.recv(1, socket.MSG_PEEK) == b"H"
        if ending == "stop":
            daemon.signal(signal.SIGTERM)
        time.sleep(0.2)  # for the daemon to close while the kernel holds most of the reply
        assert len(result_of(receive(web))) == 4000


def test_a_client_that_asks_first_is_told_to_continue(daemon):
    head, body = infer_bytes("w", STOCK[PICKS], {"Expect": "100-continue"}).split(b"\r\n\r\n", 1)
    with connect(daemon.http_port) as web:
        web.sendall(head + b"\r\n\r\n")
        assert web.recv(100).startswith(b"HTTP/1.1 100")
        web.sendall(body)
        assert_same_bits(result_of(receive(web)), daemon.gemm(STOCK)[PICKS])


def test_after_any_error_the_body_is_skipped_exactly(daemon):
    body, _ = infer_body(STOCK[PICKS])

    def with_length(change):
        head = infer_bytes("w", STOCK[PICKS], {"Content-Length": len(body) + change})[: -len(body)]
        return head + body.ljust(len(body) + change)[: len(body) + change]

    errors = [
        (infer_bytes("missing", STOCK[PICKS]), 404, "missing"),
        (infer_bytes("w", STOCK[PICKS], {"Origin": "http://example.org"}), 403, "Origin"),
        (LONG.replace(b'"inputs"', b'"inputz"', 1), 400, "inputz"),
        (with_length(-1), 400, "bytes follow the JSON"),
        (with_length(1), 400, "at least"),
        (with_length(MIB), 400, "at least"),
    ]
    with connect(daemon.http_port) as web:
        for request, status, words in errors:
            web.sendall(request)
            response = receive(web)
            assert (response.status, words in json.loads(response.body)["error"]) == (status, True)
        web.sendall(LONG)
        assert receive(web).status == 200


def test_clients_may_leave_at_any_point(daemon):
    request = infer_bytes("w", STOCK[picks_for(1, 5 * MIB)])

    def leave(turn):
        with connect(daemon.http_port) as web:
            web.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", turn % 2, 0))
            web.sendall(request if turn % 3 else request[: len(request) * (turn + 1) // 50])
            if turn % 3 == 1:
                assert web.recv(1) == b"H"

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(leave, range(48)))
    wait_until(lambda: read_metrics(daemon)['matmuld_connections{transport="http"}'] == 1)
