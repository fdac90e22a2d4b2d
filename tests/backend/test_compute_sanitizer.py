"""Products and searches under NVIDIA's compute-sanitizer, on shapes that end in the middle of every tile."""

import os
import re
import signal
import socket
import struct

import pytest

from harness import BUILD, assert_right, need, random_rows, reference, run
from harness.wire import dtype_name

pytestmark = [pytest.mark.cuda_only, pytest.mark.plain_build]

# Each shape's heights: gathered and copied, direct and staged, in one slice and in several.
HEIGHTS = {(1, 1): (1, 70), (33, 17): (1, 9, 1100), (1024, 512): (1, 17, 40, 1100), (70001, 24): (1, 70)}
F32_SHAPE = (70, 1300)
HEIGHTS[F32_SHAPE] = (1, 9, 300)


def memcheck():
    """The backend learns by failing calls which kernels a GPU has, so those are no finding."""
    return [need("compute-sanitizer"), "--report-api-errors", "no", "--error-exitcode", "1"]


def pid_of_peer(wire):
    """The sanitizer runs the daemon as its child."""
    return struct.unpack("3i", wire.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def multiply_in_every_way(wire, name, b):
    """Four requests suit the resident kernel before one sends it away; after fewer, it would stop coming."""
    for m in HEIGHTS[b.shape]:
        a = random_rows(m, b.shape[1], dtype_name(b), seed=1)
        expected = reference(a, b)
        scores = wire.gemm(a.astype("f4"), matrix=name, out_dtype="f32")
        assert_right(scores, expected)
        assert (wire.gemm(a, matrix=name) == scores.astype(b.dtype)).all()
        for fields in ({"top_k": 1}, {"top_k": min(len(b), 10)}, {"reduce": "max"}):
            assert (wire.gemm(a, matrix=name, **fields)[:, 0] == scores.max(axis=1)).all()


@pytest.mark.parametrize("spin_us", [0, 100_000], ids=["launched", "resident"])
def test_memcheck_finds_nothing(start_daemon, spin_us):
    weights = {f"w{n}": random_rows(n, k, "f32" if (n, k) == F32_SHAPE else "f16") for n, k in HEIGHTS}
    options = {
        "spin_us": spin_us,
        "health.hang_ms": 60_000,
        "health.probe_ms": 3_600_000,
        "log.level": "debug",
    }
    daemon = start_daemon(weights, prefix=memcheck(), options=options)
    with daemon.connect() as wire:
        pid = pid_of_peer(wire)
        try:
            for name, b in weights.items():
                multiply_in_every_way(wire, name, b)
        finally:
            os.kill(pid, signal.SIGTERM)
            status = daemon.wait()
            assert "ERROR SUMMARY: 0 errors" in daemon.log, daemon.log
    assert status == 0, daemon.log
    served = sum(map(int, re.findall(r"resident kernel leaves after (\d+) slices", daemon.log)))
    served -= daemon.log.count("ran out of patience")
    assert served >= 4 * len(HEIGHTS) if spin_us else served == 0


@pytest.mark.parametrize("case", ["changes clustered dot", "batches clustered dot"])
def test_memcheck_finds_nothing_in_searches(backend, case):
    result = run(*memcheck(), BUILD / "tests/search_check", backend, "auto", "20", case, timeout=150)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "same: " in result.stdout and "ERROR SUMMARY: 0 errors" in result.stdout
