"""Ten times the requests that memory holds, by every way that brings rows with it."""

import contextlib
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import frame, gemm_frame, random_rows, wait_until
from harness.bystander import bystander, holdings, resident_bytes, wait_for_holdings
from harness.callers import HttpCaller, SocketCaller
from harness.kserve import infer_bytes
from harness.machine import PATIENCE_S

MIB = 1 << 20
MEMORY_BYTES = 32 * MIB
HTTP_CONNECTION_BYTES = 256 << 10  # outside the limit, as docs/kserve.md says
A = random_rows(1, 512)


def rows_of(payload_bytes):
    return np.tile(A, (payload_bytes // A.nbytes, 1))


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    options = {"limits.memory_bytes": MEMORY_BYTES, "limits.wait_ms": 600_000, "http.infer": True}
    daemon = start_shared_daemon({"w": "random:64x512", "wide": "random:512x64"}, options=options, http=True)
    before = holdings(daemon)
    yield daemon
    wait_for_holdings(daemon, before)


def request_of(way, a, matrix="w"):
    if way == "json":
        return json.dumps({"op": "gemm", "matrix": matrix, "a": a.tolist(), "dtype": "f16"}).encode() + b"\n"
    return infer_bytes(matrix, a) if way == "http" else gemm_frame(a, matrix=matrix)


@pytest.mark.plain_build
@pytest.mark.parametrize("mix", [["payload", "payload", "http", "json"], ["http"] * 4], ids=["mixed", "http"])
def test_at_ten_times_capacity_memory_stays_within_the_limit(daemon, mix):
    expected = daemon.gemm(A, matrix="w").tobytes()
    sizes = {"payload": 8 * MIB, "http": 8 * MIB, "json": 64 << 10}
    requests = {way: request_of(way, rows_of(size)) for way, size in sizes.items()}
    ways = mix * 13

    def flood(way):
        with (HttpCaller if way == "http" else SocketCaller)(daemon) as caller:
            for _ in range(2):
                caller.socket.sendall(requests[way])
                result = caller.answer().array
                assert result.tobytes() == expected * (sizes[way] // A.nbytes)

    peak_bytes = 0
    for way in sizes:  # so that the code and the threads that serve it are resident
        flood(way)
    with bystander(daemon, "w", 512, ("regions", "ring")), ThreadPoolExecutor(len(ways)) as threads:
        wait_until(lambda: daemon.call("stats")["memory_bytes"] < 6 * MIB, "the pool to shrink")
        base_bytes = resident_bytes(daemon) - daemon.call("stats")["memory_bytes"]
        floods = [threads.submit(flood, way) for way in ways]
        while not all(each.done() for each in floods):
            peak_bytes = max(peak_bytes, resident_bytes(daemon) - base_bytes)
            time.sleep(0.002)
        assert [each.exception() for each in floods] == [None] * len(ways)
    assert peak_bytes <= MEMORY_BYTES + ways.count("http") * HTTP_CONNECTION_BYTES


@pytest.mark.plain_build
def test_the_buffers_of_unread_http_replies_are_within_the_limit(start_daemon):
    options = {"limits.memory_bytes": 32 * MIB, "limits.wait_ms": 0, "http.infer": True}
    daemon = start_daemon({"wide": "random:512x64"}, options=options, http=True)
    request = infer_bytes("wide", np.zeros((256, 64), "f2"))
    with HttpCaller(daemon) as caller:
        caller.socket.sendall(request)
        assert caller.answer().code is None
    base_bytes = resident_bytes(daemon) - daemon.call("stats")["memory_bytes"]
    with contextlib.ExitStack() as stack:
        webs = [stack.enter_context(socket.socket()) for _ in range(160)]
        for web in webs:  # so small a window keeps the reply in the daemon
            web.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            web.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
            web.settimeout(PATIENCE_S)
            web.connect(("127.0.0.1", daemon.http_port))
            web.sendall(request)
            web.recv(1, socket.MSG_PEEK)
        assert resident_bytes(daemon) - base_bytes <= 32 * MIB + len(webs) * HTTP_CONNECTION_BYTES
        assert {web.recv(12) for web in webs} == {b"HTTP/1.1 200", b"HTTP/1.1 503"}


def test_a_refused_payload_is_skipped_exactly_however_it_ends(daemon):
    refused = gemm_frame(rows_of(MIB), id=1, matrix="missing")
    with bystander(daemon, "w", 512):
        for cut in range(100_000, len(refused), 20_000):
            with daemon.connect() as wire:
                wire.send_raw(refused[:cut])
                if cut % 3 == 0:
                    wire.send_raw(refused[cut:] + frame({"op": "health", "id": 2}))
                    assert (wire.receive().code, wire.receive()["id"]) == ("unknown_matrix", 2)
                elif cut % 3 == 1:
                    wire.half_close()
                    assert (wire.receive().code, wire.at_end()) == ("bad_frame", True)
