"""Each of the socket's limits, at its value and just past it."""

import contextlib
import resource
import select
import time

import numpy as np
import pytest

from harness import assert_same_bits, frame, gemm_frame, random_rows, wait_until
from harness.bystander import bystander, exhausted, holdings, wait_for_holdings

MIB = 1 << 20
MATRICES = {"w": "random:64x512", "tall": "random:4096x8", "slot": {"random": "64x512", "writable": True}}
A = random_rows(1, 512)


def rows_of(payload_bytes):
    return np.tile(A, (payload_bytes // A.nbytes, 1))


def padded_health(line_bytes):
    return b'{"op":"health"}'.ljust(line_bytes)


def hung_up(wire, timeout_s=60):
    """Waits, without reading, for the daemon to close."""
    poll = select.poll()
    poll.register(wire.socket, select.POLLRDHUP)
    return bool(poll.poll(timeout_s * 1000))


@pytest.fixture(scope="module")
def small_daemon(start_shared_daemon):
    limits = {"line_bytes": 100_000, "tensor_bytes": MIB, "pipeline_requests": 8, "pipeline_bytes": 4 * MIB}
    return start_shared_daemon(MATRICES, options={f"limits.{key}": limit for key, limit in limits.items()})


@pytest.mark.parametrize("ending", [b"\n", b""])
def test_line_bytes(small_daemon, ending):
    with small_daemon.connect() as wire:
        wire.send_raw(padded_health(100_000) + b"\r\n" + padded_health(100_001) + ending)
        assert wire.receive()["ok"]
        reply = wire.receive()
        assert reply.code == "too_large" and "limits.line_bytes" in reply.message
        assert wire.at_end()


def test_a_payload_over_tensor_bytes_is_refused_before_it_comes(small_daemon):
    with small_daemon.connect() as wire:
        assert len(wire.gemm(rows_of(MIB), matrix="w")) == 1024
        reply = wire.request({"id": 1, "op": "gemm", "bytes": MIB + 1})
        assert (reply["id"], reply.code) == (1, "too_large") and "limits.tensor_bytes" in reply.message
        assert wire.at_end()


def test_a_result_over_tensor_bytes_does_not_close(small_daemon):
    with small_daemon.connect() as wire:
        wire.send_gemm(random_rows(129, 8), matrix="tall")
        reply = wire.receive()
        assert reply.code == "too_large" and "limits.tensor_bytes" in reply.message
        assert wire.gemm(random_rows(128, 8), matrix="tall").nbytes == MIB


@pytest.mark.parametrize(("rows", "limit"), [(32, 8), (128, 4)], ids=["requests", "bytes"])
def test_past_the_pipeline_limits_a_client_is_read_only_as_it_reads(small_daemon, rows, limit):
    def answered():
        return small_daemon.call("stats")["requests"] - before

    before = small_daemon.call("stats")["requests"]
    in_socket_buffer = 2 * MIB // (rows * 8192)  # at most
    with small_daemon.connect() as wire:
        wire.send_raw(b"".join(gemm_frame(random_rows(rows, 8), id=i, matrix="tall") for i in range(30)))
        wait_until(lambda: answered() >= limit, "the pipeline to fill")
        time.sleep(0.05)
        assert answered() <= limit + in_socket_buffer
        assert [wire.receive().check()["id"] for _ in range(30)] == list(range(30))


@pytest.fixture(scope="module")
def impatient_daemon(start_shared_daemon):
    return start_shared_daemon(MATRICES, options={"limits.stall_ms": 1000})


def test_only_stalled_clients_are_closed(impatient_daemon):
    idle, line, payload, deaf, trickle, steady, slow, refused = (impatient_daemon.connect() for _ in range(8))
    request = gemm_frame(rows_of(4 * MIB), matrix="w")
    idle.call("health")
    line.send_raw(b'{"op":')
    payload.send_raw(gemm_frame(A, id=5, matrix="w")[:-1])
    deaf.send_gemm(random_rows(300, 8), matrix="tall")
    slow.send_gemm(random_rows(1000, 8), matrix="tall")
    slow.socket.recv(1)

    refused.send({"op": "gemm", "bytes": 4 * MIB})

    def trickle_is_closed():
        for wire in (trickle, refused):
            with contextlib.suppress(BrokenPipeError):
                wire.send_raw(b"x")
        return hung_up(trickle, 0) and hung_up(refused, 0)

    for piece in range(60):
        trickle_is_closed()
        steady.send_raw(request[piece << 16 : (piece + 1) << 16])
        assert slow.socket.recv(1 << 16)
        time.sleep(0.02)
    assert not hung_up(slow, 0)
    steady.send_raw(request[60 << 16 :])
    assert steady.receive()["shape"] == [4096, 64]

    wait_until(trickle_is_closed, "the trickle to be cut off")
    assert all(hung_up(wire) for wire in (line, payload, deaf)) and idle.call("health")["ok"]
    last = payload.receive()
    assert (last["id"], last.code) == (5, "timeout") and "limits.stall_ms" in last.message


@pytest.fixture(scope="module")
def crowded_daemon(start_shared_daemon):
    return start_shared_daemon(MATRICES, options={"limits.connections": 3})


@pytest.fixture
def members(crowded_daemon):
    with (
        crowded_daemon.connect() as first,
        crowded_daemon.connect() as second,
        crowded_daemon.connect() as third,
    ):
        assert all(wire.call("health")["ok"] for wire in (first, second, third))
        yield first, second, third


def test_the_next_is_refused_whether_it_speaks_or_not(crowded_daemon, members):
    silent = [crowded_daemon.connect() for _ in range(40)]
    with crowded_daemon.connect() as wire:
        wire.send_gemm(rows_of(MIB), matrix="w")
        for refused in (wire, *silent):
            reply = refused.receive()
            assert (reply.code, reply["error"]["retry"]) == ("overloaded", True)
            assert "limits.connections" in reply.message and refused.at_end()
            refused.close()
    members[0].close()
    wait_until(lambda: members[1].call("stats")["connections"] == 2, "the freed place")


def test_administrators_still_get_in(crowded_daemon, members):
    assert crowded_daemon.call("reload")["kept"] == 3
    assert crowded_daemon.call(
        "put", rows_of(64 << 10).tobytes(), matrix="slot", shape=[64, 512], dtype="f16"
    )["ok"]
    assert members[0].call("stats")["connections"] == 3


@pytest.mark.cpu_only
def test_more_connections_than_descriptors(start_daemon):
    daemon = start_daemon(MATRICES, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)))
    before = holdings(daemon)
    with bystander(daemon, "w", 512), contextlib.ExitStack() as stack:
        codes = []
        for _ in range(200):
            wire = stack.enter_context(daemon.connect())
            with contextlib.suppress(BrokenPipeError):
                wire.send({"op": "stats"})
            codes.append(wire.receive().code)
        assert set(codes) == {None, "overloaded"} and codes.count(None) > 40
        assert daemon.call("reload")["ok"]
    wait_for_holdings(daemon, before)


MEMORY_BYTES = 16 * MIB


@pytest.fixture(scope="module")
def tight_daemon(start_shared_daemon):
    options = {
        "limits.memory_bytes": MEMORY_BYTES,
        "limits.region_bytes": MEMORY_BYTES,
        "limits.wait_ms": 200,
    }
    tight_daemon = start_shared_daemon(MATRICES, options=options)
    before = holdings(tight_daemon)
    yield tight_daemon
    wait_for_holdings(tight_daemon, before)


def test_what_can_never_fit_is_too_large_and_the_rest_fits(tight_daemon):
    with tight_daemon.connect() as wire:
        assert wire.gemm(random_rows(1530, 8), matrix="tall").nbytes > 11 * MIB
        wire.send_gemm(random_rows(1536, 8), matrix="tall")
        assert wire.receive().code == "too_large"
        reply = wire.request({"op": "gemm", "matrix": "tall", "a": [[1] * 8] * 200})
        assert reply.code == "too_large" and "limits.memory_bytes" in reply.message


def test_a_line_that_parses_to_too_much(tight_daemon):
    with tight_daemon.connect() as wire:
        reply = wire.request({"id": 3, "op": "gemm", "a": [{}] * 200_000})
        assert (reply["id"], reply.code, wire.at_end()) == (3, "too_large", True)


def test_without_memory_requests_are_refused_and_the_connection_goes_on(tight_daemon):
    with tight_daemon.connect() as wire, exhausted(tight_daemon):
        expected = wire.gemm(A, matrix="w")
        long_line = {"op": "gemm", "a": [['"]}\\'] * 9999], "id": "after the rows"}
        wire.send_raw(gemm_frame(rows_of(2 * MIB), id=1, matrix="w") + frame(long_line, b"payload\n"))
        wire.send({"id": 2, "op": "gemm", "matrix": "w", "a": [[1] * 512] * 20})
        replies = [wire.receive() for _ in range(3)]
        assert [reply["id"] for reply in replies] == [1, "after the rows", 2]
        assert {reply.code for reply in replies} == {"overloaded"}
        assert_same_bits(wire.gemm(A, matrix="w"), expected)


def test_a_client_may_fill_the_memory_without_reading(tight_daemon):
    with tight_daemon.connect() as wire:
        wire.send_raw(gemm_frame(random_rows(100, 8), matrix="tall") * 600)
        assert {wire.receive().code for _ in range(600)} == {None, "overloaded"}


def test_overloaded_leaves_before_its_payload_has_come_in_its_order_and_once(tight_daemon):
    request = gemm_frame(rows_of(8 * MIB), id=2, matrix="w")
    with tight_daemon.connect() as wire, exhausted(tight_daemon):
        wire.send_raw(gemm_frame(A, id=1, matrix="w") + request[:MIB])
        first, refusal = wire.receive(), wire.receive()
        assert (first["id"], refusal["id"], refusal.code) == (1, 2, "overloaded")
        wire.send_raw(request[MIB:] + frame({"op": "health", "id": 3}) + request[:-5])
        assert (wire.receive().check()["id"], wire.receive().code) == (3, "overloaded")
        wire.half_close()
        assert wire.at_end()


def test_a_refused_payload_that_stalls_gets_no_second_answer(start_daemon):
    """A client that has sent its next request by then would take that answer for the reply."""
    daemon = start_daemon(
        MATRICES,
        options={"limits.memory_bytes": 16 * MIB, "limits.region_bytes": 16 * MIB, "limits.stall_ms": 100},
    )
    with daemon.connect() as wire, exhausted(daemon):
        wire.send_raw(gemm_frame(rows_of(4 * MIB), matrix="w")[:1000])
        assert wire.receive().code == "overloaded"
        assert wire.at_end()


@pytest.mark.cpu_only
def test_a_config_that_sets_a_limit_which_is_gone_still_opens(start_daemon):
    daemon = start_daemon(MATRICES, config={"limits": {"skip_percent": 10, "regions": 7}})
    limits = daemon.call("info")["limits"]
    assert (limits["regions"], "skip_percent" in limits) == (7, False)
    assert "limits.skip_percent is ignored" in daemon.log
