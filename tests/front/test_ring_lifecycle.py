"""Regions and rings while the daemon spins, drains, waits for its device or loses it."""

import contextlib
import signal
import socket

import pytest

from harness import assert_same_bits, random_rows, wait_until
from harness.bystander import holdings
from harness.ring import DAEMON_ASLEEP, FAILED, Ring
from harness.shm_client import MIB, SLOW, B, K, ShmClient, both_transports, gemm_header

pytest_plugins = ["harness.mock_device"]


@pytest.mark.cpu_only
def test_a_busy_engine_parks_idle_rings_and_still_hears_them(start_daemon):
    daemon = start_daemon({"w": {"weights": B, "label": "one"}}, options={"spin_us": -1})
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(ShmClient(daemon, 8192, entries=1)) for _ in range(80)]
        for seed in range(2):
            for client in clients:
                client.ring.submit(client.write(0, random_rows(1, K, seed=seed)), (client.region, 64), 1, K)
            assert all(client.ring.collect().code is None for client in clients)
            wait_until(lambda: sum(t.ring.word(DAEMON_ASLEEP) for t in clients) == 80 - 16, "parking")


@pytest.mark.cpu_only
def test_a_drain_answers_what_a_ring_had_accepted_and_refuses_the_rest(start_daemon):
    daemon = start_daemon({"w": B, "slow": f"random:{SLOW}x{SLOW}"}, options={"default_matrix": "w"})
    with ShmClient(daemon, 2 * MIB) as client, daemon.connect() as unread:
        places = (client.region, 0), (client.region, 4096), 1, K
        unread.send_gemm(random_rows(20000, K))  # its reply holds the drain open until it is read
        unread.socket.recv(1, socket.MSG_PEEK)
        with Ring(client.wire) as late:
            client.start_slow_work("ring")
            client.ring.submit(*places, dtype=0)
            wait_until(lambda: daemon.call("stats")["errors"] == 1, "the ring to be read")
            daemon.signal(signal.SIGTERM)
            wait_until(lambda: client.wire.call("health")["status"] == "draining")
            refusal = late.call(*places)
        assert (refusal.code, refusal.retry) == ("unavailable", True)
        assert client.wire.request({"op": "alloc", "size": 1}).code == "unavailable"
        unread.receive().check()
        assert daemon.wait() == 0
        assert [client.ring.collect().code for _ in range(5)] == [None] * 4 + ["bad_request"]
        with pytest.raises(EOFError):
            client.ring.collect()


def start_stuck_work(device, client, transport):
    """One product that the device holds until the fault is mended."""
    device.cause("endless_kernel")
    places = client.write(0, random_rows(1, K)), (client.region, 4096), 1, K
    if transport == "ring":
        client.ring.submit(*places)
    else:
        client.wire.send(gemm_header(*places))
    device.wait_met("endless_kernel")


@both_transports
@pytest.mark.parametrize("ending", ["free", "close"])
def test_a_region_outlasts_the_work_that_the_device_holds(device, transport, ending):
    daemon = device.start({"w": B}, options={"health.hang_ms": 60000})
    expected = daemon.gemm(random_rows(1, K))
    with ShmClient(daemon) as client:
        start_stuck_work(device, client, transport)
        if ending == "free":
            client.wire.send({"op": "free", "region": client.region})
        else:
            client.wire.close()
        with daemon.connect() as other:  # whose free goes the same way, and so comes after
            other.call("free", region=other.alloc(1)[0])
        assert holdings(daemon)["region_bytes"] >= MIB
        device.mend("endless_kernel")
        wait_until(lambda: holdings(daemon)["mappings"] == (ending == "free"), "the region's end")
        assert_same_bits(client.read(4096, 1), expected)


def test_a_ring_entry_times_out_behind_other_work(device):
    daemon = device.start({"w": B}, options={"health.hang_ms": 60000, "batch.max_rows": 1})
    with ShmClient(daemon) as client:
        start_stuck_work(device, client, "ring")
        for timeout_us in (0, 0, 0, 0, 0, 0, 1000):
            client.ring.submit((client.region, 0), (client.region, 8192), 1, K, timeout_us=timeout_us)
        wait_until(lambda: daemon.call("stats")["errors"] == 1, "the timeout")
        device.mend("endless_kernel")
        *done, late = [client.ring.collect() for _ in range(8)]
        assert [completion.code for completion in done] == [None] * 7
        assert (late.code, late.retry, "timeout_us=1000" in late.text) == ("timeout", True, True)


@pytest.mark.parametrize("fault", ["illegal_access", "stuck_driver"])
def test_a_ring_tells_of_a_failed_device(device, fault):
    daemon = device.start({"w": B}, options={"health.hang_ms": 1000} if fault == "stuck_driver" else {})
    with ShmClient(daemon) as client:
        device.cause(fault)
        client.ring.submit((client.region, 0), (client.region, 4096), 1, K)
        assert daemon.wait() == 70
        assert client.ring.word(FAILED) == 1
        if fault == "illegal_access":
            completion = client.ring.collect()
            assert (completion.code, completion.retry) == ("device_failed", True)
