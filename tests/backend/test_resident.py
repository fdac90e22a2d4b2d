"""The resident kernel gives the bits that launched kernels give. The debug log shows that it did the work."""

import contextlib
import re
import signal
import time

import numpy as np
import pytest

from harness import DTYPES, assert_right, assert_same_bits, random_rows, reference, wait_until
from harness.tenant import MIB, Tenant

pytestmark = pytest.mark.cuda_only

# N, K, dtype, and the most rows that the kernel takes at once.
SHAPES = {
    "reference": (2048, 4096, "f16", 256),
    "ragged": (1001, 520, "bf16", 256),
    "layer": (12001, 264, "f16", 40),
}
SCALE, BIAS = random_rows(2, SHAPES["layer"][0], "f32")
HEIGHTS = (1, 2, 7, 8, 9, 16, 17, 24, 31, 32, 33, 40, 41, 64, 100, 255, 256)
STOCK_ROWS = 300
SPIN_S = 0.35  # longer than the 0.2 s for which the kernel waits for a silent daemon
GUARD = b"\xa5" * 16
DTYPE_CODES = {"f16": 1, "bf16": 2, "f32": 3}


@pytest.fixture(scope="module")
def weights():
    return {name: random_rows(n, k, dtype) for name, (n, k, dtype, _) in SHAPES.items()}


@pytest.fixture(scope="module")
def daemons(start_shared_daemon, weights):
    """One with the resident kernel and one without, which link their epilogues at the same time."""
    layer = {"vectors": {"scale": SCALE, "bias": BIAS}, "epilogue": "x * scale + bias"}
    matrices = weights | {"layer": {"weights": weights["layer"], **layer}}
    options = {"spin_us": int(SPIN_S * 1e6), "log.level": "debug", "health.probe_ms": 3_600_000}
    daemons = [
        start_shared_daemon(matrices, options=options | more, wait=False)
        for more in ({}, {"engine.resident": False})
    ]
    for daemon in daemons:
        daemon.wait_ready()
    if not re.search(r"\bG?H[128]00\b", daemon.call("info")["device"]):
        pytest.skip("these shapes need the resident kernel of an H100 or H200")
    return daemons


@pytest.fixture(scope="module")
def daemon(daemons):
    return daemons[0]


@pytest.fixture(scope="module")
def stock(daemons, weights):
    """For each matrix: rows, and their results by dtype from the daemon that only launches."""
    launching = daemons[1]
    stock = {}
    for name, (_, k, dtype, _) in SHAPES.items():
        a = random_rows(STOCK_ROWS, k, dtype, seed=1)
        results = {out: launching.gemm(a, matrix=name, out_dtype=out) for out in (dtype, "f32")}
        product = reference(a[:8], weights[name])
        assert_right(results["f32"][:8], product * SCALE + BIAS if name == "layer" else product)
        stock[name] = a, results
    with launching.connect() as wire:
        for _ in range(20):
            wire.gemm(a[:1], matrix=name)
    launching.stop()
    assert "resident kernel leaves" not in launching.log
    return stock


class Caller(Tenant):
    """Each request has other rows, at other addresses, than the last."""

    def __init__(self, daemon, stock, matrix):
        super().__init__(daemon, size=8 * MIB, entries=64)
        self.matrix = matrix
        self.n, self.k, self.dtype, self.most_rows = SHAPES[matrix]
        self.rows, self.results = stock[matrix]
        self.random = np.random.default_rng(0)
        self.pending = []
        self.batches = 0

    def _next_place(self, size):
        start = self.end + 16 * int(self.random.integers(1, 64))
        self.end = (start + size + 31) // 16 * 16
        return start

    def submit_batch(self, heights):
        """The first entry is published last, so that the daemon finds them all at once."""
        if not self.pending:
            self.end = 16 * int(self.random.integers(MIB // 16))
        first = self.ring.submitted
        requests = []
        for index, rows in reversed(list(enumerate(heights))):
            picked = self.random.integers(STOCK_ROWS, size=rows)
            out_dtype = str(self.random.choice([self.dtype, "f32"]))
            a, wanted = self.rows[picked], self.results[out_dtype][picked]
            source, out = self.write(self._next_place(a.nbytes), a), self._next_place(wanted.nbytes)
            self.memory[out - 16 : out + wanted.nbytes + 16] = GUARD + bytes(wanted.nbytes) + GUARD
            self.ring.submitted = first + index
            dtypes = {"dtype": DTYPE_CODES[self.dtype], "out_dtype": DTYPE_CODES[out_dtype]}
            target = (self.matrix, None, None)
            self.ring.submit(source, (self.region, out), rows, self.k, target=target, **dtypes)
            requests.insert(0, (out, wanted, DTYPES[out_dtype]))
        self.ring.submitted = first + len(heights)
        self.pending += requests
        self.batches += 1

    def check_pending(self):
        for out, wanted, dtype in self.pending:
            assert self.ring.collect().code is None
            assert_same_bits(self.read(out, len(wanted), self.n, dtype), wanted)
            end = out + wanted.nbytes
            assert self.memory[out - 16 : out] == self.memory[end : end + 16] == GUARD
        self.pending = []

    def run(self, batches):
        for heights in batches:
            self.submit_batch(heights)
            self.check_pending()


@contextlib.contextmanager
def resident_caller(daemon, stock, matrix):
    """Requires that the resident kernel takes three in four of the caller's batches."""
    logged = len(daemon.log)

    def served():
        return sum(map(int, re.findall(r"resident kernel leaves after (\d+) slices", daemon.log[logged:])))

    with Caller(daemon, stock, matrix) as caller:
        yield caller
        caller.wire.gemm(caller.rows[:1], matrix=matrix, top_k=1)  # which sends the kernel away
    wait_until(lambda: served() >= 0.75 * caller.batches, "the resident kernel's share", timeout_s=10)


@pytest.mark.parametrize("matrix", SHAPES)
def test_lone_requests_of_every_height(daemon, stock, matrix):
    with resident_caller(daemon, stock, matrix) as caller:
        caller.run([[1]] * 200)
        heights = [m for m in HEIGHTS if m <= caller.most_rows]
        caller.run([int(m)] for m in caller.random.permutation(heights * 3))


@pytest.mark.parametrize("matrix", SHAPES)
def test_batches_of_several_requests(daemon, stock, matrix):
    before = daemon.call("stats")["batches"]
    with resident_caller(daemon, stock, matrix) as caller:
        for count in [2, 3, 8, 32] * 8:
            caller.run([caller.random.integers(1, caller.most_rows // count + 1, count).tolist(), [1]])
        caller.run([[caller.most_rows // 8] * 8])
    assert daemon.call("stats")["batches"] - before < 2 * caller.batches


@pytest.mark.parametrize("pause_s", [0.25, SPIN_S + 0.1], ids=["within spin_us", "past spin_us"])
def test_a_pause_in_a_run(daemon, stock, pause_s):
    with resident_caller(daemon, stock, "reference") as caller:
        caller.run([[1], [3, 9]] * 10)
        time.sleep(pause_s)
        caller.run([[3, 9], [1]] * 10)


def test_launched_work_and_another_matrix_come_between(daemon, stock):
    with resident_caller(daemon, stock, "reference") as caller, Caller(daemon, stock, "ragged") as other:
        for _ in range(3):
            caller.run([[1], [5]] * 10)
            other.run([[1]] * 12)
            caller.run([[2]] * 20 + [[290]])


def test_the_daemon_is_stopped_for_longer_than_the_kernel_waits(daemon, stock):
    logged = len(daemon.log)
    with resident_caller(daemon, stock, "reference") as caller:
        caller.run([[1], [20, 4]] * 10)
        caller.submit_batch([64])
        daemon.signal(signal.SIGSTOP)
        try:
            time.sleep(0.5)
            caller.submit_batch([1, 33])
        finally:
            daemon.signal(signal.SIGCONT)
        caller.check_pending()
        caller.run([[1], [20, 4]] * 10)
    assert "the resident kernel ran out of patience" in daemon.log[logged:]
