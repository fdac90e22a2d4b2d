"""Long payloads and results side by side, which workers copy in place of the loop."""

import contextlib
import select
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import assert_same_bits, frame, gemm_frame, random_rows
from harness.bystander import holdings, wait_for_holdings

MIB = 1 << 20
K = 24  # so that no chunk ends on a round number
STOCK = random_rows(97, K)


@pytest.fixture(scope="module", params=[1, 3])
def shared_daemon(start_shared_daemon, request):
    return start_shared_daemon({"w": f"random:20x{K}"}, options={"copy_threads": request.param})


@pytest.fixture
def daemon(shared_daemon):
    before = holdings(shared_daemon)
    yield shared_daemon
    wait_for_holdings(shared_daemon, before)


def picks_for(seed, payload_bytes):
    return np.random.default_rng(seed).integers(len(STOCK), size=payload_bytes // (2 * K))


def test_every_byte_arrives_in_its_place_and_in_order(daemon):
    expected = daemon.gemm(STOCK)

    def converse(seed):
        picks = [picks_for(seed, size + 1000 * seed) for size in (6 * MIB, 100, MIB, 2 * MIB)]
        data = b"".join(gemm_frame(STOCK[each], id=i) for i, each in enumerate(picks))
        with daemon.connect() as wire:
            step = len(data) if seed % 2 else 700_001  # some pause, so that turns end early
            for start in range(0, len(data), step):
                wire.send_raw(data[start : start + step])
                time.sleep(0.003)
            wire.half_close()
            for i, each in enumerate(picks):
                reply = wire.receive()
                assert reply["id"] == i
                assert_same_bits(reply.array, expected[each])
            assert wire.at_end()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(converse, range(12)))


def test_clients_may_leave_or_break_off_at_any_point(daemon):
    request = gemm_frame(STOCK[picks_for(0, 5 * MIB)])

    def leave(turn):
        cut = len(request) * (turn + 1) // 50
        with contextlib.closing(daemon.connect()) as wire:
            wire.send_raw(request if turn % 3 == 0 else request[:cut])
            if turn % 3 == 0:
                wire.send_raw(request[:cut])
                assert wire.socket.recv(1) == b"{"
            elif turn % 3 == 1:
                wire.half_close()
                reply = wire.receive()
                assert (reply.code, wire.at_end()) == ("bad_frame", True)
                assert f" {len(request) - cut} bytes" in reply.message

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(leave, range(48)))


def test_stopped_senders_and_readers_hold_no_worker(daemon):
    picks = picks_for(1, 6 * MIB)
    request = gemm_frame(STOCK[picks])
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(8) as threads:
        wires = [stack.enter_context(daemon.connect()) for _ in range(8)]
        parts = [request, request[: 2 * MIB]] * 4
        list(threads.map(lambda wire, part: wire.send_raw(part), wires, parts))
        for result in threads.map(daemon.gemm, [STOCK[picks]] * 4):
            assert_same_bits(result, daemon.gemm(STOCK)[picks])
        wires[1].send_raw(request[2 * MIB :] + frame({"op": "health"}))
        assert_same_bits(wires[1].receive().array, wires[0].receive().array)
        assert wires[1].receive()["status"] == "ready"


@pytest.mark.plain_build
def test_payloads_overtake_a_queue_of_long_json(start_daemon):
    daemon = start_daemon({"w": f"random:1x{K}"})
    line = frame({"op": "gemm", "a": [[0.5] * K] * 10_000, "reduce": "max", "label": "refused once parsed"})
    rows = STOCK[picks_for(2, 4 * MIB)]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        wires = [stack.enter_context(daemon.connect()) for _ in range(32)]
        for wire in wires:
            wire.send_raw(line[:-1])
        for wire in wires:
            wire.send_raw(line[-1:])
        list(threads.map(daemon.gemm, [rows] * 2))
        answered = select.select([wire.socket for wire in wires], [], [], 0)[0]
        assert len(answered) < len(wires) - 8
        assert {wire.receive().code for wire in wires} == {"version_mismatch"}
