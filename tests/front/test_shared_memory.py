"""Regions and rings as any client sees them, through the harness's own ring client."""

import contextlib
import fcntl
import math
import mmap
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import threading

import numpy as np
import pytest

from harness import assert_right, assert_same_bits, random_rows, reference, wait_until
from harness.bystander import holdings, wait_for_holdings
from harness.ring import CLIENT_ASLEEP, Ring
from harness.shm_client import MIB, SLOW, B, K, N, ShmClient, both_transports, gemm_header

LIMITS = {"limits.regions": 20, "limits.region_bytes": 64 * MIB, "limits.tensor_bytes": 16 * MIB}


@pytest.fixture(scope="module")
def shared_daemon(start_shared_daemon):
    matrices = {"w": {"weights": B, "label": "one"}, "slow": f"random:{SLOW}x{SLOW}"}
    daemon = start_shared_daemon(matrices, options={"default_matrix": "w", **LIMITS})
    wait_until(lambda: holdings(daemon)["connections"] == 1)
    return daemon, {**holdings(daemon), "memory_bytes": math.inf}  # the payload pool shrinks in its own time


@pytest.fixture
def daemon(shared_daemon):
    """Every test must leave the daemon's regions, mappings and descriptors as it found them."""
    yield shared_daemon[0]
    wait_for_holdings(*shared_daemon)


@pytest.fixture
def client(daemon):
    with ShmClient(daemon) as client:
        yield client


@contextlib.contextmanager
def ring_bystander(daemon):
    """Another client checks every bit of its own results for as long as the block runs."""
    stop, failures = threading.Event(), []

    def work():
        try:
            with ShmClient(daemon) as client:
                seed = 0
                while seed < 3 or not stop.wait(0.001):
                    client.check(seed := seed + 1)
        except Exception as failure:
            failures.append(failure)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert not failures


def test_every_transport_gives_the_same_bits_wherever_the_rows_lie(client):
    places = random.Random(1)
    for seed, rows in enumerate([1, 1, 1, 2, 8, 8, 17, 64, 129, 1500, 1, 1]):
        a = random_rows(rows, K, seed=seed)
        expected = client.wire.gemm(a)
        assert_right(expected, reference(a, B))
        for transport in ("regions", "ring"):
            source = client.write(16 * places.randrange(20000), a)
            out = client.write(MIB // 2 + 16 * places.randrange(20000), np.full(rows * N + 1, np.nan, "f2"))
            assert client.call(transport, source, out, rows) == (None, "one")
            assert_same_bits(client.read(out[1], rows), expected)
            assert np.isnan(client.read(out[1] + expected.nbytes, 1, 1))
        assert_same_bits(client.wire.request(gemm_header(source, None, rows)).array, expected)
        client.wire.request(gemm_header(None, (client.region, 0), rows), a.tobytes()).check()
        assert_same_bits(client.read(0, rows), expected)


def test_the_rings_header_and_options_are_where_the_docs_say(client):
    ring = client.ring
    assert (ring.reply["layout"], ring.reply["entries"]) == (1, 8)
    assert ring.reply["size"] >= 512 + 8 * 1376
    assert ring.memory[:16] == b"ring" + struct.pack("<3I", 1, 8, 0)
    a = random_rows(3, K, "f32")
    client.wire.send_gemm(a, top_k=5)
    best = client.wire.receive()
    places = (client.write(0, a), (client.region, 1024), 3, K)

    done = ring.call(*places, dtype=3, top_k=5, timeout_us=2**32 - 1, target=("w", "one", best["version"]))
    assert (done.code, done.dtype, done.columns, done.version) == (None, 3, 5, best["version"])
    assert client.memory[1024 : 1024 + len(best.payload)] == best.payload
    for number, name in enumerate(["sum", "min", "max", "nanmin", "nanmax", "logsumexp"], 1):
        assert ring.call(*places, dtype=3, reduce=number).text == "one"
        assert_same_bits(client.read(1024, 3, 1, np.float32), client.wire.gemm(a, reduce=name))
    assert ring.call(*places, dtype=3, out_dtype=3).columns == N
    assert_same_bits(client.read(1024, 3, N, np.float32), client.wire.gemm(a, out_dtype="f32"))

    assert ring.call(*places, target=("w", "two", None)).code == "version_mismatch"
    assert ring.call(*places).code == "version_mismatch"  # a target stays
    assert ring.call(*places, target=(None, None, "1")).code == "version_mismatch"
    assert (
        ring.call((client.region, 0), (client.region, 4096), 1, SLOW, target=("slow", None, None)).text == ""
    )


@pytest.mark.parametrize(
    ("fields", "code", "text"),
    [
        ({"flags": 8}, "bad_request", "unknown flags"),
        ({"dtype": 0}, "bad_request", "dtype must be"),
        ({"out_dtype": 4}, "bad_request", "out_dtype must be"),
        ({"reduce": 7}, "bad_request", "reduce must be"),
        ({"dtype": 2}, "dtype_mismatch", "got bf16"),
        ({"out_size": 2 * N - 1}, "bad_request", "room for 65"),
        ({"target": ("x" * 64, None, None)}, "bad_request", "at most 63"),
        ({"target": ("x", None, None)}, "unknown_matrix", "slow, w"),
    ],
)
def test_a_bad_entry_is_explained_and_counted(client, fields, code, text):
    errors = client.wire.call("stats")["errors"]
    refusal = client.ring.call((client.region, 0), (client.region, 1024), 1, K, **fields)
    assert (refusal.code, refusal.retry) == (code, False)
    assert text in refusal.text
    assert client.wire.call("stats")["errors"] == errors + 1
    assert client.ring.call((client.region, 0), (client.region, 1024), 1, K, target=[None] * 3).code is None


@both_transports
def test_a_tensor_must_lie_inside_the_connections_own_region(daemon, client, transport):
    own = client.region
    with ShmClient(daemon) as stranger:
        for source, out, rows, code, text in [
            ((stranger.region, 0), (own, 64), 1, "bad_request", "in: this connection has no region"),
            ((own, 0), (stranger.region, 0), 1, "bad_request", "out: this connection has no region"),
            ((own + 65536, 0), (own, 64), 1, "bad_request", "no region"),
            ((own, 8), (own, 64), 1, "bad_request", "multiple of 16"),
            ((own, MIB - 32), (own, 64), 1, "bad_request", "outside region"),
            ((own, 0), (own, 2**63 - 16), 1, "bad_request", "outside region"),
            ((own, 0), (own, 32), 1, "bad_request", "overlap"),
            ((own, 64), (own, 0), 1, "bad_request", "overlap"),
            ((own, 0), (own, 64), 2**32 - 1, "too_large", "limits.tensor_bytes"),
            ((own, MIB - 8 * K * 2), (own, 0), 8, None, "one"),
            ((own, MIB), (own, MIB), 0, None, "one"),
        ]:
            answer = client.call(transport, source, out, rows)
            assert answer[0] == code
            assert text in answer[1]
        assert client.wire.request({"op": "free", "region": stranger.region}).code == "bad_request"
        assert not any(stranger.memory[:4096])
        stranger.check(transport=transport)


def test_completions_keep_their_order_past_a_slow_request(daemon):
    with ShmClient(daemon, 4 * MIB) as client:
        client.start_slow_work("ring", count=1)
        small = (client.region, 3 * MIB), (client.region, 3 * MIB + 1024), 1
        client.ring.submit(*small, K, target=("w", None, None))
        client.ring.submit(*small, K + 1)
        client.ring.submit(*small, K)
        answers = [client.ring.collect() for _ in range(4)]
        assert [(a.code, a.columns) for a in answers] == [
            (None, SLOW),
            (None, N),
            ("shape_mismatch", 0),
            (None, N),
        ]


def test_shared_memory_is_sealed(daemon):
    with daemon.connect() as wire:
        wire.call("alloc", size=8192)
        wire.call("ring")
        for fd in list(wire.fds)[:2]:
            for change in (0, 1 << 24):
                with pytest.raises(PermissionError):
                    os.ftruncate(fd, change)
            with pytest.raises(PermissionError):
                fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)


@both_transports
def test_a_region_serves_from_its_alloc_to_its_free_and_is_never_given_again(client, transport):
    a, seen = random_rows(1, K), {}
    expected = client.wire.gemm(a).tobytes()
    for _ in range(25):
        region, memory = client.wire.alloc(4096)
        assert region not in seen
        assert not any(memory[:])
        seen[region] = memory
        assert client.call(transport, client.write(0, a), (region, 0), 1)[0] is None
        client.wire.call("free", region=region)
        assert client.call(transport, client.write(0, -a), (region, 0), 1)[0] == "bad_request"
    assert client.wire.request({"op": "free", "region": region}).code == "bad_request"
    assert all(memory[: len(expected)] == expected for memory in seen.values())


@both_transports
def test_free_waits_for_accepted_work(daemon, transport):
    a = random_rows(512, SLOW)
    expected = daemon.gemm(a, matrix="slow")
    with ShmClient(daemon, 2 * MIB) as client:
        client.write(0, a)
        client.start_slow_work(transport)
        if transport == "ring":
            assert client.ring.collect().code is None  # so the first has been taken, and perhaps all
        client.wire.send({"op": "free", "region": client.region})
        assert all(client.wire.receive()["ok"] for _ in range(1 if transport == "ring" else 5))
        assert_same_bits(client.read(MIB, 512, SLOW), expected)
        assert holdings(daemon)["mappings"] == 1  # the ring
        while client.ring.collected < client.ring.submitted:
            assert client.ring.collect().code in (None, "bad_request")


def test_each_limit_refuses_just_past_its_value(daemon):
    def refusal(wire, op, **fields):
        reply = wire.request({"op": op, **fields})
        return reply.code, reply.message

    with daemon.connect() as wire, daemon.connect() as other:
        for size in (56 * MIB + 1, 2**63 - 1):
            code, message = refusal(wire, "alloc", size=size)
            assert (code, "limits.region_bytes" in message) == ("too_large", True)
        assert refusal(wire, "alloc", size=0)[0] == "bad_request"
        assert [refusal(wire, "ring", entries=n)[0] for n in (3, 8192)] == ["bad_request", "too_large"]

        everything = wire.call("alloc", size=56 * MIB)["region"]
        os.close(wire.fds.pop())
        assert refusal(other, "alloc", size=1)[0] == refusal(other, "ring")[0] == "overloaded"
        wire.call("free", region=everything)
        for _ in range(16):
            other.call("ring", entries=1)
        assert "16 rings" in refusal(other, "ring", entries=1)[1]
        regions = [other.call("alloc", size=1)["region"] for _ in range(4)]
        assert "limits.regions is 20" in refusal(other, "alloc", size=1)[1]
        other.call("free", region=regions[0])
        other.call("alloc", size=1)


def test_clients_vanish_at_every_step(daemon):
    with ring_bystander(daemon):
        for step in range(60):
            with daemon.connect() as wire:
                wire.send({"op": "alloc", "size": 4096})
                wire.send({"op": "ring"})
                for _ in range(step % 3):
                    wire.receive()
        for transport in ("regions", "ring"):
            with ShmClient(daemon, 2 * MIB) as client:
                client.start_slow_work(transport, count=8)


VICTIM = """
import json, mmap, os, socket, struct, sys
wire = socket.socket(socket.AF_UNIX)
wire.connect(sys.argv[1])
def call(**request):
    wire.sendall(json.dumps(request).encode() + b"\\n")
    line, fds, _, _ = socket.recv_fds(wire, 4096, 2)
    return json.loads(line), fds
region = call(op="alloc", size=2 << 20)[0]["region"]
reply, (fd, wakeups) = call(op="ring", entries=4)
ring = mmap.mmap(fd, reply["size"])
struct.pack_into("<QQ48x64s", ring, 512 + 4 * 64, 1, 0, b"slow")
for i in range(4):
    entry = (i + 1, i == 0, 1, 0, 0, 512, int(sys.argv[3]), region, 0, region, 1 << 20, 1 << 20, 0, 0)
    struct.pack_into("<I4BII5QII", ring, 512 + 64 * i, *entry)
struct.pack_into("<I", ring, 256, 1)
os.write(wakeups, b"0")
os.kill(os.getpid(), int(sys.argv[2]))
"""


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_client_is_killed_or_stopped_with_work_in_flight(daemon, fate):
    before = daemon.call("stats")["rows"]
    with ring_bystander(daemon):
        victim = subprocess.Popen(
            [sys.executable, "-S", "-c", VICTIM, daemon.socket, str(int(fate)), str(SLOW)]
        )
        try:
            event = os.waitid(os.P_PID, victim.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            assert event.si_status == fate
            if fate == signal.SIGSTOP:
                wait_until(lambda: daemon.call("stats")["rows"] >= before + 4 * 512, "its work to be done")
        finally:
            victim.kill()
            victim.wait()


def test_noise_in_a_ring_harms_only_its_client(daemon):
    noise = random.Random(2)
    with ring_bystander(daemon), ShmClient(daemon, entries=16) as client:
        ring = client.ring
        for _ in range(60):
            for _ in range(16):
                ring.submit((client.region, 0), (client.region, 4096), 1, K, wake=False)
                ring.memory[512 + 64 * noise.randrange(16) + noise.randrange(4, 64)] = noise.randrange(256)
            ring.wakeups.send(b"0")
            while ring.word(ring.completions_at + 32 * 15) != ring.submitted:
                ring.memory[512 + 64 * noise.randrange(16) + noise.randrange(4, 64)] = noise.randrange(256)
                ring.memory[ring.targets_at : ring.texts_at] = noise.randbytes(16 * 256)
                ring.memory[:512] = noise.randbytes(512)
        for _ in range(200):
            ring.memory[:] = noise.randbytes(len(ring.memory))
            ring.set_word(512, ring.submitted + 1)
            with contextlib.suppress(BlockingIOError):
                ring.wakeups.send(b"0")
        client.check(transport="regions")


def test_a_client_that_abuses_its_wakeups_or_its_pages_harms_nobody(daemon):
    with ring_bystander(daemon), ShmClient(daemon, entries=512) as client:
        ring, places = client.ring, ((client.region, 0), (client.region, 4096), 1, K)
        for _ in range(512):  # more wakeups than its socket holds, never read
            ring.set_word(CLIENT_ASLEEP, 1)
            ring.submit(*places)
            while not ring.has_completion():
                os.sched_yield()
            ring.collected += 1
        socket.send_fds(ring.wakeups, [b"0"], [client.wire.socket.fileno()])
        with contextlib.suppress(BlockingIOError):
            for _ in range(2000):
                ring.wakeups.send(b"0" * 100)
        ring.wakeups.shutdown(socket.SHUT_RDWR)
        for memory in (client.memory, ring.memory):
            memory.madvise(mmap.MADV_REMOVE)
        assert client.call("regions", *places)[0] is None


def test_unread_completions_pause_only_their_own_ring(client):
    with Ring(client.wire, 4) as unread:
        for _ in range(4):
            unread.submit((client.region, 8192), (client.region, 16384), 1, K)
        for seed in range(10):
            client.check(seed)
        assert [unread.collect().code for _ in range(4)] == [None] * 4
