"""No user can take all of a limit, and health is always answered."""

import contextlib
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness import MATMULD, gemm_frame, run, wait_until
from harness.users import NOBODY, connection_of, needs_root

pytestmark = pytest.mark.cpu_only

MIB = 1 << 20


@pytest.fixture(scope="module")
def daemon(start_shared_daemon):
    limits = {"connections": 32, "memory_bytes": 64 * MIB, "region_bytes": 16 * MIB, "wait_ms": 600_000}
    options = {"socket_mode": "0666", **{f"limits.{key}": value for key, value in limits.items()}}
    daemon = start_shared_daemon({"w": "random:1x512"}, options=options)
    daemon.folder.chmod(0o755)
    return daemon


def wait_for_stat(daemon, name, value):
    def reached():
        with daemon.connect() as wire:
            return wire.request({"op": "stats"}).header.get(name) == value

    wait_until(reached, f"{name} to be {value}")


def request_of(size):
    return gemm_frame(np.zeros((size // 1024, 512), "f2"))


def test_health_is_answered_when_its_own_user_has_taken_every_connection(daemon):
    wait_for_stat(daemon, "connections", 1)
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(daemon.connect()) for _ in range(100)]
        assert [daemon.status() for _ in range(40)] == ["ready"] * 40
        assert wires[0].call("stats")["connections"] == 28


@needs_root
def test_a_user_with_idle_connections_leaves_some_for_others(daemon):
    wait_for_stat(daemon, "connections", 1)
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(connection_of(daemon.socket, NOBODY))
        assert daemon.gemm(np.zeros((1, 512), "f2")).shape == (1, 1)


@needs_root
def test_a_user_with_all_the_regions_allowed_leaves_some_for_others(daemon):
    with connection_of(daemon.socket, NOBODY) as greedy:
        while greedy.request({"op": "alloc", "size": 256 << 10})["ok"]:
            pass
        assert daemon.call("stats")["region_bytes"] == 14 * MIB
        assert daemon.call("alloc", size=MIB)["ok"]
    wait_for_stat(daemon, "region_bytes", 0)


@needs_root
def test_memory_goes_first_to_the_user_who_holds_least(daemon):
    """Two of these fit. One user has two half sent and three waiting before the other asks."""
    request = request_of(20 * MIB)
    with ThreadPoolExecutor(1) as thread, contextlib.ExitStack() as stack:
        greedy = [stack.enter_context(connection_of(daemon.socket, NOBODY)) for _ in range(5)]
        for index, wire in enumerate(greedy):
            wire.send_raw(request[: -1 if index < 2 else 1000])
        wait_for_stat(daemon, "waiting_requests", 3)
        other = stack.enter_context(daemon.connect())
        sending = thread.submit(other.send_raw, request)
        wait_for_stat(daemon, "waiting_requests", 4)
        greedy[0].close()
        sending.result()
        assert other.receive()["ok"]


def test_a_freed_region_counts_until_it_is_unmapped(daemon):
    wait_for_stat(daemon, "region_bytes", 0)
    with daemon.connect() as wire:
        region, memory = wire.alloc(10 * MIB)
        wire.call("free", region=region)
        refusal = wire.request({"op": "alloc", "size": 10 * MIB})
        assert (refusal.code, "still mapped" in refusal.message) == ("overloaded", True)
        memory.close()
        _, memory = wire.alloc(10 * MIB)
    wait_for_stat(daemon, "connections", 1)
    assert daemon.call("stats")["region_bytes"] == 10 * MIB
    memory.close()
    wait_for_stat(daemon, "region_bytes", 0)


def test_too_few_descriptors_to_serve_anyone_is_an_error_at_the_start(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))

    flags = ["--backend", "cpu", "--matrix", "w=random:8x8", "--socket", os.fspath(tmp_path / "s")]
    result = run(MATMULD, *flags, preexec_fn=limit)
    assert (result.returncode, "ulimit -n" in result.stderr) == (78, True), result.stderr
