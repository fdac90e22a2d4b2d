"""Regions and rings while the daemon spins, drains, waits for its device or loses it."""

import contextlib
import signal
import socket

import pytest

from harness import assert_same_bits, random_rows, wait_until
from harness.ring import DAEMON_ASLEEP, FAILED, Ring
from harness.tenant import MIB, SLOW, B, K, Tenant, both_transports, gemm_header
from harness.witness import holdings

pytest_plugins = ["harness.mock_device"]


@pytest.mark.cpu_only
def test_a_busy_engine_parks_idle_rings_and_still_hears_them(start_daemon):
    daemon = start_daemon({"w": {"weights": B, "label": "one"}}, options={"spin_us": -1})
    with contextlib.ExitStack() as stack:
        tenants = [stack.enter_context(Tenant(daemon, 8192, entries=1)) for _ in range(80)]
        for seed in range(2):
            for tenant in tenants:
                tenant.ring.submit(tenant.write(0, random_rows(1, K, seed=seed)), (tenant.region, 64), 1, K)
            assert all(tenant.ring.collect().code is None for tenant in tenants)
            wait_until(lambda: sum(t.ring.word(DAEMON_ASLEEP) for t in tenants) == 80 - 16, "parking")


@pytest.mark.cpu_only
def test_a_drain_answers_what_a_ring_had_accepted_and_refuses_the_rest(start_daemon):
    daemon = start_daemon({"w": B, "slow": f"random:{SLOW}x{SLOW}"}, options={"default_matrix": "w"})
    with Tenant(daemon, 2 * MIB) as tenant, daemon.connect() as unread:
        places = (tenant.region, 0), (tenant.region, 4096), 1, K
        unread.send_gemm(random_rows(20000, K))  # its reply holds the drain open until it is read
        unread.socket.recv(1, socket.MSG_PEEK)
        with Ring(tenant.wire) as late:
            tenant.start_slow_work("ring")
            tenant.ring.submit(*places, dtype=0)
            wait_until(lambda: daemon.call("stats")["errors"] == 1, "the ring to be read")
            daemon.signal(signal.SIGTERM)
            wait_until(lambda: tenant.wire.call("health")["status"] == "draining")
            refusal = late.call(*places)
        assert (refusal.code, refusal.retry) == ("unavailable", True)
        assert tenant.wire.request({"op": "alloc", "size": 1}).code == "unavailable"
        unread.receive().check()
        assert daemon.wait() == 0
        assert [tenant.ring.collect().code for _ in range(5)] == [None] * 4 + ["bad_request"]
        with pytest.raises(EOFError):
            tenant.ring.collect()


def start_stuck_work(device, tenant, transport):
    """One product that the device holds until the fault is mended."""
    device.cause("endless_kernel")
    places = tenant.write(0, random_rows(1, K)), (tenant.region, 4096), 1, K
    if transport == "ring":
        tenant.ring.submit(*places)
    else:
        tenant.wire.send(gemm_header(*places))
    device.wait_met("endless_kernel")


@both_transports
@pytest.mark.parametrize("ending", ["free", "close"])
def test_a_region_outlasts_the_work_that_the_device_holds(device, transport, ending):
    daemon = device.start({"w": B}, options={"health.hang_ms": 60000})
    expected = daemon.gemm(random_rows(1, K))
    with Tenant(daemon) as tenant:
        start_stuck_work(device, tenant, transport)
        if ending == "free":
            tenant.wire.send({"op": "free", "region": tenant.region})
        else:
            tenant.wire.close()
        with daemon.connect() as other:  # whose free goes the same way, and so comes after
            other.call("free", region=other.alloc(1)[0])
        assert holdings(daemon)["region_bytes"] >= MIB
        device.mend("endless_kernel")
        wait_until(lambda: holdings(daemon)["region_bytes"] < MIB, "the region's end")
        assert_same_bits(tenant.read(4096, 1), expected)


def test_a_ring_entry_times_out_behind_other_work(device):
    daemon = device.start({"w": B}, options={"health.hang_ms": 60000, "batch.max_rows": 1})
    with Tenant(daemon) as tenant:
        start_stuck_work(device, tenant, "ring")
        for timeout_us in (0, 0, 0, 0, 0, 0, 1000):
            tenant.ring.submit((tenant.region, 0), (tenant.region, 8192), 1, K, timeout_us=timeout_us)
        wait_until(lambda: daemon.call("stats")["errors"] == 1, "the timeout")
        device.mend("endless_kernel")
        *done, late = [tenant.ring.collect() for _ in range(8)]
        assert [completion.code for completion in done] == [None] * 7
        assert (late.code, late.retry, "timeout_us=1000" in late.text) == ("timeout", True, True)


@pytest.mark.parametrize("fault", ["illegal_access", "stuck_driver"])
def test_a_ring_tells_of_a_failed_device(device, fault):
    daemon = device.start({"w": B}, options={"health.hang_ms": 1000} if fault == "stuck_driver" else {})
    with Tenant(daemon) as tenant:
        device.cause(fault)
        tenant.ring.submit((tenant.region, 0), (tenant.region, 4096), 1, K)
        assert daemon.wait() == 70
        assert tenant.ring.word(FAILED) == 1
        if fault == "illegal_access":
            completion = tenant.ring.collect()
            assert (completion.code, completion.retry) == ("device_failed", True)
