"""Regions and rings while the daemon spins, waits for its device or loses it."""

import contextlib

import pytest

from harness import assert_same_bits, random_rows, wait_until
from harness.bystander import holdings
from harness.ring import DAEMON_ASLEEP, FAILED
from harness.shm_client import MIB, B, K, ShmClient, both_transports, gemm_header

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
