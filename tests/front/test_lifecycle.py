"""A request's life, from its header to its answer. Each rule holds on every transport that it applies to."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import assert_right, assert_same_bits, frame, random_rows, reference, wait_until
from harness.bystander import holdings, wait_for_holdings
from harness.callers import CALLERS, STREAM_CALLERS, HttpCaller
from harness.kserve import infer_bytes, read_metrics

pytest_plugins = ["harness.mock_device"]

MIB = 1 << 20
B = random_rows(8, 512)
A = random_rows(3, 512)
LARGE = np.tile(A[:1], (8 * MIB // A[0].nbytes, 1))
HUGE = np.tile(LARGE, (3, 1))  # two do not fit the shared daemon together
TIGHT = {"limits.memory_bytes": 48 * MIB, "limits.wait_ms": 600_000, "http.infer": True}
PATIENT = {"health.hang_ms": 600_000, "limits.drain_ms": 600_000}

every_transport = pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
streams = pytest.mark.parametrize("caller", STREAM_CALLERS.values(), ids=STREAM_CALLERS)


@pytest.fixture(scope="module")
def shared_daemon(start_shared_daemon):
    matrices = {"w": B, "single": B.astype("f4"), "slot": {"weights": B, "writable": True}}
    return start_shared_daemon(matrices, options=TIGHT, http=True)


@pytest.fixture
def daemon(shared_daemon):
    """Every test must give back all that it took."""
    wait_until(lambda: holdings(shared_daemon)["connections"] == 1)
    before = {**holdings(shared_daemon), "memory_bytes": float("inf")}  # the pool shrinks in its own time
    yield shared_daemon
    wait_for_holdings(shared_daemon, before)


def wait_for_stat(daemon, name, value):
    wait_until(lambda: daemon.call("stats")[name] == value, f"{name} to be {value}")


def put(daemon, b):
    fields = {"matrix": "slot", "shape": list(b.shape), "dtype": "f16", "durable": False}
    return daemon.call("put", b.tobytes(), **fields)["version"]


@every_transport
def test_the_result_has_the_type_of_the_rows(daemon, caller):
    with caller(daemon) as client:
        for matrix, dtype in [
            ("w", "f16"),
            ("w", "f32"),
            ("single", "f16"),
            ("single", "bf16"),
            ("single", "f32"),
        ]:
            a = A.astype("f4") if dtype == "f32" else random_rows(3, 512, dtype)
            result = client.call(a, matrix=matrix).array
            assert result.dtype == a.dtype
            assert_right(result, reference(a, B))
            assert_same_bits(result, daemon.gemm(a, matrix=matrix))


@every_transport
def test_an_error_counts_once_under_its_matrix_and_the_connection_goes_on(daemon, caller):
    def errors():
        counted = read_metrics(daemon).get('matmuld_errors_total{matrix="w",code="shape_mismatch"}', 0)
        return np.array([daemon.call("stats")["errors"], counted])

    before = errors()
    with caller(daemon) as client:
        answer = client.call(np.zeros((400, 511), "f2"))
        assert (answer.code, answer.retry) == ("shape_mismatch", False)
        assert_right(client.call(A).array, reference(A, B))
    assert list(errors() - before) == [1, 1]


@streams
def test_a_refused_request_that_then_breaks_off_counts_once(daemon, caller):
    before = daemon.call("stats")["errors"]
    with caller(daemon) as client:
        client.send(LARGE, matrix="missing", held_back=MIB)
        wait_for_stat(daemon, "errors", before + 1)
        client.socket.shutdown(1)
        while client.socket.recv(4096):
            pass
    assert daemon.call("stats")["errors"] == before + 1


@streams
@pytest.mark.parametrize("new_n", [8, 100])
def test_the_version_is_the_one_served_at_the_last_byte(daemon, caller, new_n):
    old, new = put(daemon, B), random_rows(new_n, 512, seed=5)
    with caller(daemon) as client:
        client.send(LARGE, matrix="slot", held_back=1)
        version = put(daemon, new)
        client.send_rest()
        answer = client.answer()
    assert answer.version == version != old
    assert_right(answer.array[-1:], reference(A[:1], new))


@streams
def test_a_burst_of_four_times_the_memory_is_all_served(daemon, caller):
    expected = daemon.gemm(A[:1], matrix="w").tobytes() * len(LARGE)

    def call(_):
        with caller(daemon) as client:
            answer = client.call(LARGE)
            return answer.code or answer.array.tobytes() == expected

    with ThreadPoolExecutor(24) as threads:
        assert list(threads.map(call, range(24))) == [True] * 24


def long_json(caller, values):
    """Numbers take many times their text once parsed, however few digits they have."""
    a = np.zeros((values // 512, 512), "f2")
    if caller is HttpCaller:
        return infer_bytes("w", a, binary=False)
    return frame({"op": "gemm", "matrix": "w", "a": a.tolist()})


@streams
@pytest.mark.cpu_only
@pytest.mark.parametrize(("values", "codes"), [(200_000, {None}), (370_000, {None, "overloaded"})])
def test_long_headers_never_wait_for_each_others_memory(start_daemon, caller, values, codes):
    """Four texts fill the memory. The smaller then take turns; a larger one needs the room of the others."""
    daemon = start_daemon({"w": B}, options=TIGHT, http=True)
    request = long_json(caller, values)
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(caller(daemon)) for _ in range(4)]
        for client in clients:
            client.socket.sendall(request[:-1])
        wait_until(lambda: daemon.call("stats")["memory_bytes"] > 32 * MIB)
        for client in clients:
            client.socket.sendall(request[-1:])
        assert {client.answer().code for client in clients} == codes


@streams
def test_a_request_waits_unread_while_short_ones_pass(daemon, caller):
    with caller(daemon) as first, caller(daemon) as second, caller(daemon) as short:
        first.send(HUGE, held_back=1)
        with ThreadPoolExecutor(1) as thread:
            sending = thread.submit(second.send, HUGE)
            wait_for_stat(daemon, "waiting_requests", 1)
            assert_right(short.call(A).array, reference(A, B))
            assert not sending.done()
            first.close()
            sending.result()
        assert len(second.answer().array) == len(HUGE)


@streams
def test_a_wait_ends_at_the_requests_timeout_and_the_connection_goes_on(daemon, caller):
    with caller(daemon) as first, caller(daemon) as second:
        first.send(HUGE, held_back=1)
        began = time.monotonic()
        answer = second.call(HUGE, timeout_us=100_000)
        assert (answer.code, answer.retry) == ("overloaded", True)
        assert time.monotonic() - began > 0.09
        assert_right(second.call(A).array, reference(A, B))
        first.send_rest()
        assert len(first.answer().array) == len(HUGE)


@streams
@pytest.mark.cpu_only
def test_a_stalled_sender_is_told_and_a_stalled_reader_closed_and_their_memory_serves_another(
    start_daemon, caller
):
    options = {"limits.memory_bytes": 48 * MIB, "limits.stall_ms": 700, "http.infer": True}
    daemon = start_daemon({"w": B, "tall": "random:4096x8"}, options=options, http=True)
    with caller(daemon) as idle, caller(daemon) as sender, caller(daemon) as reader:
        assert idle.call(A).code is None
        reader.send(np.zeros((1500, 8), "f2"), matrix="tall")
        sender.send(np.tile(LARGE, (2, 1)), held_back=1)
        assert len(idle.call(HUGE).array) == len(HUGE)
        answer = sender.answer()
        assert (answer.code, answer.retry, sender.socket.recv(1)) == ("timeout", True, b"")
        daemon.wait_log("reply")
        assert idle.call(A).code is None


def start_stuck_work(device, client):
    """One product that the device holds until the fault is mended."""
    device.cause("endless_kernel")
    client.send(A, matrix="slot")
    device.wait_met("endless_kernel")


@pytest.fixture
def mock_daemon(device):
    options = {**PATIENT, "limits.memory_bytes": 48 * MIB, "limits.wait_ms": 600_000}
    return device.start({"w": B, "slot": {"weights": B, "writable": True}}, options=options)


@every_transport
def test_work_that_has_not_begun_times_out(device, mock_daemon, caller):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(caller(mock_daemon))]
        start_stuck_work(device, clients[0])

        def one_has_timed_out():
            """The device takes a few more before any has to queue."""
            clients.append(stack.enter_context(caller(mock_daemon)))
            clients[-1].send(A, timeout_us=1000)
            time.sleep(0.02)
            return mock_daemon.call("stats")["errors"] > 0

        wait_until(one_has_timed_out)
        device.mend("endless_kernel")
        outcomes = [(answer.code, answer.retry) for answer in (client.answer() for client in clients)]
    assert set(outcomes) == {(None, False), ("timeout", True)}
    assert mock_daemon.call("stats")["errors"] == outcomes.count(("timeout", True))


@every_transport
def test_rings_regions_and_the_pool_do_not_wait_for_a_load(device, mock_daemon, caller):
    device.cause("stuck_upload")
    with ThreadPoolExecutor(1) as thread:
        putting = thread.submit(put, mock_daemon, random_rows(8, 512, seed=5))
        device.wait_met("stuck_upload")
        with caller(mock_daemon) as client:
            a = LARGE if caller in STREAM_CALLERS.values() else A  # more than the pool has at rest
            assert_right(client.call(a).array[:1], reference(A[:1], B))
        assert not putting.done()
        device.mend("stuck_upload")
        putting.result()


@every_transport
def test_a_lone_request_reaches_the_device_as_one_run_of_rows(device, caller):
    b, a = random_rows(8, 4096), random_rows(64, 4096, seed=5)
    daemon = device.start({"w": b})
    device.cause("several_segments")
    with caller(daemon) as client:
        assert_right(client.call(a).array, reference(a, b))
    assert not (device.folder / "several_segments.met").exists()


@every_transport
def test_a_stop_answers_accepted_work_and_refuses_new(device, mock_daemon, caller):
    with caller(mock_daemon) as accepted, caller(mock_daemon) as late:
        start_stuck_work(device, accepted)
        mock_daemon.signal(signal.SIGTERM)
        wait_until(lambda: mock_daemon.status() == "draining")
        refusal = late.call(A)
        assert (refusal.code, refusal.retry) == ("unavailable", True)
        device.mend("endless_kernel")
        assert_right(accepted.answer().array, reference(A, B))
        assert mock_daemon.wait() == 0


@streams
def test_a_stop_answers_those_that_are_half_sent_or_waiting(mock_daemon, caller):
    with caller(mock_daemon) as paused, caller(mock_daemon) as in_header, caller(mock_daemon) as waiting:
        in_header.socket.sendall(caller.encode(A, "w")[:50])
        paused.send(HUGE, held_back=MIB)
        with ThreadPoolExecutor(1) as thread:
            sending = thread.submit(waiting.send, HUGE)
            wait_for_stat(mock_daemon, "waiting_requests", 1)
            mock_daemon.signal(signal.SIGTERM)
            sending.result()
        assert [client.answer().code for client in (paused, in_header, waiting)] == ["unavailable"] * 3
        assert mock_daemon.wait() == 0


@streams
def test_a_drain_that_runs_out_answers_the_work_that_is_left(device, caller):
    daemon = device.start({"w": B}, options={**PATIENT, "limits.drain_ms": 0, "batch.max_rows": 1})
    device.cause("endless_kernel")
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(caller(daemon)) for _ in range(100)]
        for client in clients:
            client.send(LARGE[:30])
        wait_until(lambda: daemon.call("stats")["queued_rows"] > 99 * 30)
        daemon.signal(signal.SIGTERM)
        assert {client.answer().code for client in clients} == {"unavailable"}
    device.mend("endless_kernel")
    assert daemon.wait() == 0


@every_transport
def test_a_lost_device_fails_accepted_work(device, mock_daemon, caller):
    with caller(mock_daemon) as client:
        device.cause("illegal_access")
        answer = client.call(A)
        assert (answer.code, answer.retry, mock_daemon.wait()) == ("device_failed", True, 70)
