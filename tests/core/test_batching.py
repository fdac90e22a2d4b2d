"""Batching, timeouts and turns as a client sees them. Batches are held open, so nothing here races."""

import pytest

from harness import assert_right, random_rows, reference, wait_until

FULL_BATCH = 8
B = random_rows(33, 17)


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    options = {"batch.max_delay_us": 50_000_000, "batch.max_rows": FULL_BATCH}
    return start_shared_daemon({"w": B, "other": B, "big": "random:512x512"}, options=options)


def counters(daemon, since=None):
    stats = daemon.call("stats")
    return {key: stats[key] - (since or {}).get(key, 0) for key in ("requests", "rows", "batches", "errors")}


def wait_for_queue(daemon, rows):
    wait_until(lambda: daemon.call("stats")["queued_rows"] == rows, f"{rows} queued rows")


def send_rows(daemon, count, **fields):
    """Each row goes on a connection of its own."""
    wires = [daemon.connect() for _ in range(count)]
    for wire, row in zip(wires, random_rows(count, 17), strict=True):
        wire.send_gemm(row[None], **fields)
    return wires


def assert_answered(wires):
    for wire, row in zip(wires, random_rows(len(wires), 17), strict=True):
        assert_right(wire.receive().array, reference(row[None], B))


def test_rows_of_many_connections_leave_as_one_batch_for_each_matrix(daemon):
    before = counters(daemon)
    held = send_rows(daemon, FULL_BATCH - 1, matrix="other")
    assert_answered(send_rows(daemon, FULL_BATCH, matrix="w"))
    wait_for_queue(daemon, FULL_BATCH - 1)
    assert_answered(send_rows(daemon, 1, matrix="other", out_dtype="f32"))
    assert_answered(held)
    assert counters(daemon, before) == {"requests": 16, "rows": 16, "batches": 2, "errors": 0}


def test_no_batch_is_taller_than_max_rows(daemon):
    before = counters(daemon)
    a = random_rows(5 * FULL_BATCH + 1, 17)
    assert_right(daemon.gemm(a, matrix="w"), reference(a, B))
    assert counters(daemon, before) == {"requests": 1, "rows": len(a), "batches": 6, "errors": 0}


def test_a_request_that_has_not_begun_times_out_alone(daemon):
    before = counters(daemon)
    held = send_rows(daemon, 2, matrix="w")
    late = send_rows(daemon, 1, matrix="w", timeout_us=1000)[0].receive()
    assert (late.code, late["error"]["retry"]) == ("timeout", True)
    wait_for_queue(daemon, 2)
    assert_answered(send_rows(daemon, FULL_BATCH - 2, matrix="w"))
    assert_answered(held)
    assert counters(daemon, before) == {"requests": 9, "rows": 8, "batches": 1, "errors": 1}


def test_closing_cancels_what_has_not_begun(daemon):
    before = counters(daemon)
    wires = send_rows(daemon, 3, matrix="w")
    wait_for_queue(daemon, 3)
    for wire in wires:
        wire.close()
    wait_for_queue(daemon, 0)
    assert counters(daemon, before)["batches"] == 0


@pytest.mark.plain_build
@pytest.mark.parametrize(("matrix", "k"), [("big", 512), ("w", 17)])
def test_a_few_rows_overtake_a_long_stream(daemon, matrix, k):
    """The stream is far longer than the test, which ends it by closing."""
    rows, row_bytes = 16000, 1024
    with daemon.connect() as stream:
        region, _ = stream.alloc(2 * rows * row_bytes)
        places = {
            "in": {"region": region, "offset": 0},
            "out": {"region": region, "offset": rows * row_bytes},
        }
        for _ in range(200):
            stream.send({"op": "gemm", "matrix": "big", "shape": [rows, 512], "dtype": "f16", **places})
        wait_until(lambda: daemon.call("stats")["queued_rows"] > rows, "a backlog")
        assert len(daemon.gemm(random_rows(FULL_BATCH, k), matrix=matrix)) == FULL_BATCH
        assert daemon.call("stats")["queued_rows"] > 0
    wait_for_queue(daemon, 0)
